"""Lets a loader that release 0.1.0 pickled find the classes that have since moved.

A pickle names each class by its module. Importing this module registers a stand-in for each old
module. `resources` imports it, and a pickled loader names that module before any of these.
"""

import sys
from types import ModuleType

from zmqloader._fetch.job import StreamPosition
from zmqloader._trainer.resume.epoch_run import Position, SeedPolicy
from zmqloader._trainer.resume.history import History
from zmqloader._trainer.resume.state import State

_OLD_PATHS = {
    "zmqloader._pool.job.Bookmark": StreamPosition,
    "zmqloader._trainer.history.History": History,
    "zmqloader._trainer.passes.Habit": SeedPolicy,
    "zmqloader._trainer.position.Position": Position,
    "zmqloader._trainer.state.State": State,
}

for _path, _class in _OLD_PATHS.items():
    _module, _, _name = _path.rpartition(".")
    setattr(sys.modules.setdefault(_module, ModuleType(_module)), _name, _class)
