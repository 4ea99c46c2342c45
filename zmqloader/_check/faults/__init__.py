"""This package looks for faults in one loader, by making its first batches in several ways.

- examination.py chooses the tests for a loader, and has the one for pools.
- map_style.py has the tests for a map-style dataset, and streams.py those for an IterableDataset.
- sampler.py draws the first indices, and looks for any that come twice.
- contents.py looks for NaNs, and for constant or equal samples.
- overwriting.py looks for one object that is returned again and again.
- draws.py looks for generators whose draws repeat.
- fixed_seeds.py looks for a generator that is made with one seed for every sample.
- results.py words the findings and the notes.
- trials.py makes batches in one way, in a process of its own, and compares two such trials.
- fields.py reduces a sample to a small summary of each field.
"""
