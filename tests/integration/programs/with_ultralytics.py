import json
import os
from pathlib import Path

from ultralytics import YOLO, settings
from ultralytics.data.augment import Mosaic

settings.update({"sync": False})
make_mosaic = Mosaic.get_indexes


def counted(mosaic, *arguments, **keywords):
    with open("mosaics", "a") as log:
        log.write(f"{os.getpid()}\n")
    return make_mosaic(mosaic, *arguments, **keywords)


def use_workers(trainer):
    trainer.args.workers = 2  # it has chosen 0, as the device is a CPU


def mark_batch(trainer):
    with open("mosaics", "a") as log:
        log.write(f"epoch {trainer.epoch} in {os.getpid()}\n")


Mosaic.get_indexes = counted
losses = []
model = YOLO("yolo11n.yaml")
model.add_callback("on_pretrain_routine_start", use_workers)
model.add_callback("on_train_batch_start", mark_batch)
model.add_callback("on_train_batch_end", lambda trainer: losses.append(trainer.loss.item()))
model.train(
    data="data.yaml",
    epochs=3,
    close_mosaic=2,
    imgsz=64,
    batch=4,
    device="cpu",
    pretrained=False,
    amp=False,
    plots=False,
    project=os.path.abspath("runs"),
)
Path("losses0.json").write_text(json.dumps(losses))
