"""Sends an epoch's tasks, receives its batches, and copies them to the device.

- epochs.py is what the iterator calls. It gets batches from an engine, or makes them itself.
- engine.py keeps the window full, waits for each batch, and enforces the timeouts.
- message_loop.py sends tasks to the local workers and the pools, and acts on their replies.
- hosts.py keeps the reads of a remote store's blocks on one host, and has them start early.
- pinned.py places the workers that have their own state, and replaces them where it can.
- socket_lock.py shares the sockets between the loop's thread and a background thread.
- turns.py shares the global generators between the loaders on several threads.
- worker_conditions.py lets the trainer make a batch as a worker would.
- receiver.py reads a batch's bytes into buffers, which memory.py allocates.
- decoder.py rebuilds the batch around those buffers. It has nothing to do with a store's decoders.
- worker_output.py shows what pools' workers and spawned workers have printed, warned of and logged.
- device.py copies batches to the device.
"""
