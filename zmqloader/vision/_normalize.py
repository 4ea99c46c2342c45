"""Converts a batch of uint8 images into a model's input, on the device where the batch is."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def normalize(
    images: "torch.Tensor",
    mean: float | Sequence[float] = 0.0,
    std: float | Sequence[float] = 1.0,
    *,
    dtype: "torch.dtype | None" = None,
    channels_last: bool = False,
) -> "torch.Tensor":
    """Return `(images / 255 - mean) / std`, with the channels moved before the height and width.

    Call this in the training loop, so that batches travel to the trainer and the GPU as uint8. It
    runs on the device where `images` is.

    Args:
        images: A uint8 tensor with the shape (N, H, W, C). The result has the shape (N, C, H, W).
        mean: One number, or one for each channel, on a scale from 0 to 1.
        std: The standard deviation, in the same form as `mean`.
        dtype: The result's floating-point type, which is float32 by default. The arithmetic is done
            in at least float32.
        channels_last: Whether to give the result torch's `channels_last` memory format.
    """
    import torch

    if not isinstance(images, torch.Tensor) or images.dtype is not torch.uint8:
        found = images.dtype if isinstance(images, torch.Tensor) else type(images).__name__
        raise TypeError(f"normalize takes a uint8 tensor, not {found}")
    dtype = dtype or torch.float32
    if not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point type, not {dtype}")
    means, deviations = _floats(mean), _floats(std)
    channels, counts = images.shape[-1:], {len(means), len(deviations)}
    # A last axis longer than 4 is probably a width, unless there are that many means or stds.
    if images.ndim < 3 or not counts <= {1, *channels} or channels[0] > max(4, *counts):
        raise ValueError(
            f"normalize takes images with their channels last, and a mean and std for each. It got "
            f"the shape {tuple(images.shape)}, with {len(means)} and {len(deviations)} values. "
            "For grey images, pass images[..., None]."
        )
    if not all(deviations) or max(*means, *deviations) > 2:
        raise ValueError("mean and std are on a scale from 0 to 1, and std must not be 0")
    compute_dtype = torch.promote_types(dtype, torch.float32)
    gain, offset = _gain_and_offset(means, deviations, compute_dtype, images.device)
    planes = images.movedim(-1, -3)
    memory_format = torch.preserve_format if channels_last else torch.contiguous_format
    return planes.to(compute_dtype, memory_format=memory_format).mul_(gain).add_(offset).to(dtype)


def _floats(values: float | Sequence[float]) -> tuple[float, ...]:
    try:
        return tuple(map(float, values))  # type: ignore[arg-type]
    except TypeError:
        return (float(values),)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=32)
def _gain_and_offset(
    means: tuple[float, ...],
    deviations: tuple[float, ...],
    dtype: "torch.dtype",
    device: "torch.device",
) -> "tuple[torch.Tensor, torch.Tensor]":
    """Return the tensors to multiply the images by, and then to add.

    They are cached, because copying them to a GPU would make the loop wait for that GPU.
    """
    import torch

    mean, std = (
        torch.tensor(values, dtype=torch.float64, device="cpu").view(-1, 1, 1)
        for values in (means, deviations)
    )
    return (1 / (255 * std)).to(device, dtype), (-mean / std).to(device, dtype)
