"""Chooses the number of local workers for a loader with num_workers="auto".

- policy.py makes the decisions, from measurements alone.
- sizer.py takes those measurements, and resizes the worker group.
- draws.py warns of a sampler whose order would depend on the count.
- host.py finds this rank's share of the machine's CPUs and memory.
"""
