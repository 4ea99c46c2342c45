"""This package reads an IterableDataset, and saves and restores its position.

- reader.py is the place to start. It reads one process's copy of the dataset.
- dataset_place.py saves and restores the dataset between its epochs.
- parts.py saves what the dataset's own state leaves out.
- tracker.py works out where a copy of it will start its next epoch.
- sample_digest.py tells whether one that is read again gives the same samples.
"""
