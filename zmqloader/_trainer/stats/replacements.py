"""Logs the samples that on_error="replace" has replaced, and raises if there are too many."""

import logging

from zmqloader._base.errors import ZmqLoaderError
from zmqloader._wire.messages import Report

logger = logging.getLogger("zmqloader")

# An epoch counts as having had at least this many samples, or else one bad sample near its start
# would exceed the limit.
_FEWEST_SAMPLES = 400


class Replacements:
    """Counts an epoch's replaced samples. It logs each sample only once, however often it fails."""

    def __init__(self) -> None:
        self._logged: set[str] = set()
        self._samples = self._replaced = 0

    def start_epoch(self) -> None:
        self._samples = self._replaced = 0

    def add(self, report: Report, max_replaced: float) -> None:
        """Count one batch, and raise if more than the fraction `max_replaced` has now failed."""
        self._samples += report.samples
        if not report.replaced:
            return
        self._replaced += len(report.replaced)
        for name, error in report.replaced:
            if name not in self._logged:
                self._logged.add(name)
                logger.warning("zmqloader replaced %s, which raised %s", name, error)
        if self._replaced > max_replaced * max(self._samples, _FEWEST_SAMPLES):
            raise ZmqLoaderError(
                f"{self._replaced:,} of this epoch's {self._samples:,} samples so far have failed, "
                f"which is more than max_replaced={max_replaced:g} allows. The last was {name}, "
                f"which raised {error}"
            )
