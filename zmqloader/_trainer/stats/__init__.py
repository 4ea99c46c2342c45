"""Measures where the loop's time goes, and gives advice.

- recorder.py adds up the times of each batch.
- result.py defines `Stats`, which `ZmqLoader.stats` returns, and prints it.
- advice.py names the bottleneck, and says what would help.
- overdue.py finds the batches that one slow sample has held up.
- replacements.py logs and limits the samples that on_error="replace" has replaced.
"""

from zmqloader._trainer.stats.result import SourceStats, Stats

# Pickles written by release 0.1.0 look for these classes here.
__all__ = ["SourceStats", "Stats"]
