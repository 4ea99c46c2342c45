"""The device of the GPU benchmarks. It is the CPU only in a rehearsal."""

import argparse

import torch


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_usable, default="cuda", help="cuda, or cpu to rehearse")


def _usable(name: str) -> str:
    if name not in ("cuda", "cpu"):
        raise argparse.ArgumentTypeError("it must be cuda or cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("this benchmark needs a GPU, and torch sees none")
    return name


def describe_device(name: str) -> str:
    if name == "cpu":
        return "The CPU stood in for the GPU."
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"The GPU is an {torch.cuda.get_device_name()}, with {toolkit}."
