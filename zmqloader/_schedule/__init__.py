"""This package decides who makes which batch.

- scheduler.py runs in a loader. It sends each batch to a pool or the local workers, and retries.
- estimates.py tells the scheduler how fast each of those is, and when a batch is overdue.
- homes.py tells it which of those should make the batches that read some blocks of a remote store.
- dispatcher.py runs in a worker group. It gives each task to a worker, and finds stuck workers.
- shares.py runs in a pool. It divides the workers among the trainers, which sets their windows.

Nothing here has a socket, a clock or a thread. Callers pass in the time as `now`, so the tests can
run this code in simulated time.
"""
