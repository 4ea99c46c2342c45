"""This package starts, runs, watches and replaces worker processes, for a trainer or a pool.

The trainer or pool that holds a worker group is called its owner here.

In the owner:
- group.py sends tasks to the workers and replaces those that die. Its docstring tells what happens
  when a worker dies or hangs.
- launcher.py says what the group needs in order to start and end processes. template.py does that
  by forking, and spawner.py by starting new interpreters.
- forking.py is the main loop of a template, and of any other process that forks on request.
- forked/ deals with what a fork does to a job's files, connections and threads.
- local.py is the group of a loader's local workers.

In a worker:
- worker.py is the main loop, which receives tasks and sends batches back.
- batch_maker.py starts the job, seeds each batch, and sets up torch and OpenCV.
- watchdog.py is a second thread, which reports what a slow task is doing.
- prefetcher.py is a third, which starts to fetch from a server what later tasks will read.
- output.py collects prints, warnings and log records for the trainer. In a pool, it reads the
  prints from the pipes in output_pipes.py.

On both sides:
- processes.py kills a worker, describes how it ended, and has the ways in which a process exits.
- crash_log.py saves the step and the stack of a worker that crashes or hangs.
"""
