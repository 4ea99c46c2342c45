"""The trainer's side of the loader. It is the only package that imports torch at import time.

- loader.py defines `ZmqLoader`, and iterator.py the iterator that the loop holds.
- settings.py defines the loader's own options, and reads a loader into settings and a job.
- options.py keeps those options on a loader, and passes them to one that a framework rebuilds.
- renewal.py replaces persistent workers after one of their settings has been assigned anew.
- install.py makes plain DataLoaders use zmqloader.
- resources.py holds what a loader keeps from one epoch to the next.
- planning.py works out from a sampler how an epoch will go through stores that lie on a server.
- batch.py defines a batch's indices and timing, which the packages below pass to each other.
- old_paths.py lets old pickles find the classes that have moved.
- ahead/ plans the reads from such stores.
- auto/ chooses the number of local workers for num_workers="auto".
- engine/ gets the batches from the workers, and copies them to the device.
- frameworks/ serves the loaders of accelerate and torchdata.
- resume/ saves and loads states, and replays batches.
- sampler/ holds `ShardSampler`.
- stats/ measures where the loop's time goes.
"""
