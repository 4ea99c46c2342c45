"""This module pickles a logger that was built directly, which `logging.getLogger` cannot find.

A worker's copy has no handlers. Its records go to the trainer under a key that finds the original.
"""

import itertools
import logging
import weakref
from typing import Any

KEY_ATTRIBUTE = "_zmqloader_key"

_STAYING = {"handlers", "filters", "manager", "_cache"}
_sent: weakref.WeakValueDictionary[str, logging.Logger] = weakref.WeakValueDictionary()


def reduce_logger(logger: logging.Logger) -> Any:
    if logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger:
        return NotImplemented
    keys = (f"{logger.name}\0{number}" for number in itertools.count())
    key = next(key for key in keys if _sent.setdefault(key, logger) is logger)
    state = {name: value for name, value in vars(logger).items() if name not in _STAYING}
    return _new_logger, (type(logger),), state | {KEY_ATTRIBUTE: key}


def find_logger(key: str) -> logging.Logger:
    """In the trainer, return the logger that has this key or this name."""
    return _sent.get(key) or logging.getLogger(key.partition("\0")[0])


def _new_logger(kind: Any) -> Any:
    logger = object.__new__(kind)
    logging.Logger.__init__(logger, "")
    return logger
