"""Measures where the training loop's time goes, and gives advice."""

from zmqloader._trainer.stats.result import SourceStats, Stats

# Pickles written by release 0.1.0 look for these classes here.
__all__ = ["SourceStats", "Stats"]
