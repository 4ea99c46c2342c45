"""This module fits an input to the store to which it is appended.

An append cannot be undone, so whatever looks like a mistake is refused before anything is written.
"""

from zmqloader._base.errors import StoreError
from zmqloader._pack.files.names import canonical, simplified
from zmqloader._pack.source import PackOptions, PackSource, some
from zmqloader._store.manifest import Manifest


def match_classes(source: PackSource, store: Manifest, options: PackOptions) -> None:
    """Spell the source's classes as the store does, and refuse a new one that may be a typo."""
    known = set(store.classes)
    spellings = {canonical(name): name for name in store.classes}
    source.classes = [n if n in known else spellings.get(canonical(n), n) for n in source.classes]
    similar = {simplified(name): name for name in store.classes if len(name) > 1}
    for name in () if options.classes else source.classes:
        if name not in known and (other := similar.get(simplified(name))):
            raise StoreError(
                f"the store has the class {other!r}, and the new samples have {name!r}. Correct "
                "that. If they are two classes, list all the classes in a file, and pass it as "
                "--classes."
            )


def describe_changes(before: Manifest, after: Manifest) -> list[str]:
    """Return a line for each thing that an append has changed, and that a program may rely on."""
    lines = []
    if added := after.classes[len(before.classes) :]:
        lines.append(
            f"Added {len(added):,} class(es), from label {len(before.classes)} on: {some(added, 9)}"
        )
    new_labels = dict(after.labels).keys() - dict(before.labels).keys()
    if after.classes and (largest := max(new_labels, default=0)) >= len(after.classes):
        lines.append(f"Warning: the label {largest} is none of the {len(after.classes):,} classes")
    for name, field in after.fields.items():
        if (old := before.fields.get(name)) is None:
            lines.append(f"Warning: only the new samples have the field {name!r}")
        elif (old.kind, old.dtype, old.shape) != (field.kind, field.dtype, field.shape):
            was = f"{old.dtype or old.kind} {old.shape or ''}".replace("None", "*").strip()
            lines.append(f"Warning: the field {name!r} was always {was}, and now it varies")
    return lines
