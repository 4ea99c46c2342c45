"""This package sends a job, and the user's own modules, to workers in other interpreters.

- pickled_job.py turns a job into the parts that a pool or a spawned worker gets.
- parts.py describes those parts, and loading.py makes a job of them again.
- run_identity.py tells one run from another.
- modules/ gathers the source of the user's own modules, and imports it on a pool.
- job_pickler.py pickles a job, with the globals and class attributes that its code can reach.
- code_pickler.py pickles the functions and classes in a job, and rebuilds them.
- reach.py finds those globals and class attributes.
- places.py names what an import makes, and gives it the trainer's attributes in another process.
- values.py, with reducers/, pickles arrays, open files and other values that need a rule.
- shared_values.py brings values in shared memory to workers at each epoch.
- process_settings.py brings the trainer's environment and other settings to workers.
- switches.py lists the libraries' settings among those.
"""
