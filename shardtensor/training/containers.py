"""The tensors inside a module's inputs and outputs."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals

_ATOMS = (type(None), bool, int, float, str, bytes, bytearray, range)

# Set this attribute on an input that must not be cast, such as a label.
EXACT = "_shardtensor_exact"

Undo = list[Callable[[], None]]


def tensors_in(value: Any, seen: set[int] | None = None) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    seen = set() if seen is None else seen
    if isinstance(value, _ATOMS) or id(value) in seen:
        return []
    seen.add(id(value))
    entries = _entries(value)
    parts = _parts(value)[0] if entries is None else (part for _, part in entries[0])
    return [tensor for part in parts for tensor in tensors_in(part, seen)]


def cast_floats(value: Any, dtype: torch.dtype, undo: Undo, seen: set[int] | None = None) -> Any:
    """Cast the floating tensors in `value`. A mutable container is changed in place.

    The module may add to the container, and the caller must see that. The functions appended to
    `undo` put the original tensors back.
    """
    if isinstance(value, Tensor):
        is_cast = value.is_floating_point() and value.dtype != dtype and EXACT not in vars(value)
        return value.to(dtype) if is_cast else value
    seen = set() if seen is None else seen
    if isinstance(value, _ATOMS) or id(value) in seen:
        return value
    entries = _entries(value)
    if entries is None:
        parts, rebuild = _parts(value)
        cast = [cast_floats(part, dtype, undo, seen) for part in parts]
        return value if all(a is b for a, b in zip(parts, cast, strict=True)) else rebuild(cast)
    seen.add(id(value))
    for key, part in entries[0]:
        if (new := cast_floats(part, dtype, undo, seen)) is not part:
            entries[1](key, new)
            undo.append(functools.partial(_put_back, value, new, part))
    return value


def _put_back(container: Any, cast: Any, original: Any) -> None:
    entries, assign = _entries(container) or ((), None)
    for key, part in entries:
        if part is cast:
            assign(key, original)  # type: ignore[misc]


def _entries(value: Any) -> tuple[Iterable[tuple[Any, Any]], Callable[[Any, Any], None]] | None:
    """A mutable container's entries, and a function that replaces one. None for other values."""
    if isinstance(value, MutableMapping):
        return list(value.items()), value.__setitem__
    if isinstance(value, MutableSequence):
        return list(enumerate(value)), value.__setitem__
    if isinstance(value, SimpleNamespace):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        return None
    entries = [(name, getattr(value, name, None)) for name in names]
    return entries, functools.partial(object.__setattr__, value)


def _parts(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """An immutable container's entries, and a function that builds one like it."""
    if type(value) is tuple:
        return list(value), tuple
    parts, structure = internals.flatten_tree(value, is_leaf=lambda part: part is not value)
    if structure.is_leaf():
        return [], lambda _: value
    return parts, lambda new: internals.unflatten_tree(new, structure)
