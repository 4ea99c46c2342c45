"""Looks at the samples of one trial for NaNs, and for constant or equal samples."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from zmqloader._check.faults.results import Result, finding, note
from zmqloader._check.faults.trials import Batch, Sample, digest_of

_LEAST_SAMPLES = 4
_LEAST_SHARE = 0.1  # Real datasets have a few equal or blank samples.
_LEAST_SIZE = 16  # Samples with fewer elements may well be equal by chance.
# A field with such a word in its name is not the model's input, and may be the same in all samples.
_NOT_AN_INPUT = re.compile(
    r"(.*mask|pad(ding)?|pos(ition(al)?)?|type|segment(ation)?|label|target|weight|shape|size)s?",
    re.IGNORECASE,
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def label_samples(batch: Batch, is_batched: bool) -> list[str]:
    """Return the words for each sample's index, or empty ones if the indices are not known."""
    if batch.indices is not None:
        indices = list(batch.indices) if is_batched else [batch.indices]
        if len(indices) == len(batch.samples):
            return [label_index(index) for index in indices]
        return [label_index(batch.indices)] * len(batch.samples)
    return [""] * len(batch.samples)


def label_index(index: Any) -> str:
    return repr(index.tolist() if hasattr(index, "tolist") else index)


def distinct_samples(batches: Sequence[Batch], is_batched: bool) -> list[Sample]:
    """Return the samples, without those whose index has come before."""
    samples: dict[str | int, Sample] = {}
    for batch in batches:
        for label, sample in zip(label_samples(batch, is_batched), batch.samples, strict=True):
            samples.setdefault(label or len(samples), sample)
    return list(samples.values())


def key_of(sample: Sample) -> tuple[int | None, ...]:
    return tuple(summary.digest for summary in sample.values())


def find_nans(batches: Sequence[Batch], is_batched: bool) -> Iterator[Result]:
    """Report the values that are not finite, unless collate_fn removes them."""
    places: dict[str, list[str]] = {}
    for number, batch in enumerate(batches):
        if batch.collated and not _not_finite(batch.collated):
            continue
        for label, sample in zip(label_samples(batch, is_batched), batch.samples, strict=True):
            for name in _not_finite(sample):
                place = f"at index {label[:60]}" if label else f"in batch {number}"
                places.setdefault(name, []).append(place)
        if not any(map(_not_finite, batch.samples)):
            for name in _not_finite(batch.collated):
                places.setdefault(name, []).append(f"in batch {number}")
    if places:
        name, where = next(iter(places.items()))
        source = "collate_fn" if name.startswith("batch") else "a transform"
        yield finding(
            "NaN or infinite values",
            places,
            f"{source} divides by zero, overflows or takes the logarithm of 0, or the data has "
            "missing values. check_finite=True finds such a sample anywhere in a run.",
            f"The first is {where[0]}." + f" There are {len(where) - 1} more." * (len(where) > 1),
        )


def _not_finite(row: Sample) -> list[str]:
    return [
        name
        for name, summary in row.items()
        if summary.nans or (summary.infinities and "mask" not in name.lower())
    ]


def find_constant(
    samples: list[Sample], reseeded: Callable[[], list[Sample]] = list
) -> Iterator[Result]:
    """Report samples that are all the same, or whose input is the same or is often blank.

    `reseeded` reads the same samples with another seed, or gives none if that cannot be done.
    """
    if len(samples) < _LEAST_SAMPLES:
        return
    names = list({name: None for sample in samples for name in sample})
    varied = [name for name in names if len({digest_of(one, name) for one in samples}) > 1]
    seen = f"All {len(samples)} samples that were read have the same value."
    if names and not varied and _is_legible(samples):
        cause = "the dataset ignores the index, or hides an error and returns a placeholder."
        yield finding("constant samples", names, cause, seen)
        return
    first = samples[0]
    arrays = [name for name, summary in first.items() if summary.is_array]
    inputs = [name for name in arrays if _may_be_input(name) and first[name].fill != 1]
    if not inputs or first[name := inputs[0]].size < _LEAST_SAMPLES:
        return
    cause = (
        "the dataset hides an error and returns a placeholder, or a cast or a scale wipes out the "
        "values."
    )
    rivals = [first[other].size for other in arrays if other in varied]
    if name not in varied and first[name].size >= _LEAST_SIZE * max(rivals, default=0):
        yield finding("constant samples", [name], cause, seen)
        return
    fills = Counter(sample[name].fill for sample in samples if name in sample)
    is_often_blank = fills[0] >= max(2, _LEAST_SHARE * len(samples))
    if is_often_blank and fills.keys() == {0, None} and first[name].size >= _LEAST_SIZE:
        seen = f"It holds only zeros in {fills[0]} of the {len(samples)} samples that were read."
        pairs = zip(samples, reseeded(), strict=False)
        again = [_is_blank(other, name) for one, other in pairs if _is_blank(one, name)]
        if sum(again) < (1 - _LEAST_SHARE) * len(again):
            seen += " That suits dropout, but not a transform whose errors are hidden."
            yield note("samples are blank at random", [name], seen)
        else:
            yield finding("blank samples", [name], cause, seen)


def _is_blank(sample: Sample, name: str) -> bool:
    return name in sample and sample[name].fill == 0


def _may_be_input(name: str) -> bool:
    return not any(map(_NOT_AN_INPUT.fullmatch, _WORD.findall(name)))


def find_equal(samples: list[Sample]) -> Iterator[Result]:
    """Report samples that are equal in every field, although they should be different ones."""
    counts = Counter(map(key_of, samples))
    if not (copies := len(samples) - len(counts)) or not _is_legible(samples):
        return
    is_large = sum(summary.size for summary in samples[0].values()) >= _LEAST_SIZE
    is_regular = len(counts) >= _LEAST_SAMPLES and len(set(counts.values())) == 1
    # In a table of categories, the rows differ only in how they combine their fields' few values.
    has_id = any(len({digest_of(one, n) for one in samples}) == len(counts) for n in samples[0])
    seen = f"{copies} of the {len(samples)} samples that were read are copies of others."
    if (is_regular and has_id) or (is_large and copies >= max(2, _LEAST_SHARE * len(samples))):
        cause = "the dataset maps several indices to one item, or lists its files more than once."
        yield finding("samples come twice", samples[0], cause, seen)
    elif is_large or is_regular:
        yield note("some samples are equal", detail=seen)


def _is_legible(samples: list[Sample]) -> bool:
    """Return True unless the samples might differ in a value that could not be looked into."""
    return all(sample and None not in key_of(sample) for sample in samples)
