"""This package is `zmqloader check`, which tests a program's loaders and then stops the program.

These run in the command's own process:

- supervisor.py starts the program, follows its events, and kills it.
- report.py turns the events into the report and the exit status.

These run in each process of the program:

- watcher.py sees the loaders, has each one examined, and decides when to stop.
- origins.py says where a loader was made.
- late_loaders.py asks frameworks for the loaders that they would make after the first epoch.
- isolation.py calls a function in a forked process, so that the trainer is not changed.
- faults/ examines one loader, in such a process.

events.py is the file through which the program's processes report to the command.
"""
