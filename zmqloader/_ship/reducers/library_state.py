"""This module adds the state that some libraries leave out of their own pickles."""

from typing import Any


def reduce_pandas(table: Any) -> Any:
    """Keep the attributes that the user has given a DataFrame or a Series."""
    kind = type(table)
    internal = {"_attrs", *getattr(kind, "_internal_names_set", ())}
    own = {n: v for n, v in vars(table).items() if n not in internal and not hasattr(kind, n)}
    if not own:
        return NotImplemented
    make, arguments, state = table.__reduce_ex__(5)[:3]
    return make, arguments, (state, own), None, None, _restore


def reduce_tokenizer(tokenizer: Any) -> Any:
    """Keep the one setting of a Hugging Face Tokenizer that is not in its JSON."""
    if not getattr(tokenizer, "encode_special_tokens", False):
        return NotImplemented
    make, arguments, state = tokenizer.__reduce_ex__(5)[:3]
    return make, arguments, (state, {"encode_special_tokens": True}), None, None, _restore


def _restore(value: Any, states: tuple[Any, dict[str, Any]]) -> None:
    value.__setstate__(states[0])
    for name, item in states[1].items():
        object.__setattr__(value, name, item)
