"""Has a framework make the validation loaders that it would make only after some training.

This is done just before the program is killed, so it does no harm if it confuses the framework.
"""

import sys
from typing import Any

from zmqloader._check.origins import frames

_LIGHTNINGS = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def make_late_loaders() -> None:
    """Ask each framework's Trainer that is on this thread's stack."""
    selves: list[Any] = [frame.f_locals.get("self") for frame in frames()]
    for value in {id(value): value for value in selves}.values():
        if _is_trainer(value, "transformers.trainer"):
            _ask_transformers(value)
        elif any(_is_trainer(value, module) for module in _LIGHTNINGS):
            _ask_lightning(value)


def _is_trainer(value: Any, module: str) -> bool:
    return module in sys.modules and isinstance(value, sys.modules[module].Trainer)


def _ask_lightning(trainer: Any) -> None:
    """Set up the loops' data. A loop that already has its data does nothing."""
    if trainer.sanity_checking:  # A validation step that takes gradients has stopped the program.
        trainer.training = True
        trainer.fit_loop.setup_data()
    if trainer.enable_validation:
        trainer.validating = True
        trainer.fit_loop.epoch_loop.val_loop.setup_data()


def _ask_transformers(trainer: Any) -> None:
    if isinstance(trainer.eval_dataset, dict):
        for name in trainer.eval_dataset:
            trainer.get_eval_dataloader(name)
    elif trainer.eval_dataset is not None:
        trainer.get_eval_dataloader()
