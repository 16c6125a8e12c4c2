"""Flattening nested state into checkpoint entries, and restoring it.

[Note: outlines]
Torch flattens nested state into entries with dotted keys, which loses integer keys, tuples and
empty containers. We write the same entries, so that torch can load them, and one more: the value's
outline. That is a copy of its containers in which each leaf is replaced by the key of its entry.
"""

import collections
import contextlib
import functools
import io
import pickle
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardtensor.checkpoint import parts
from shardtensor.construct.placements import is_distributed
from shardtensor.errors import CheckpointError
from shardtensor.memory import host_bytes

KeyPath = tuple[str | int, ...]
Outline = Any

# Other mappings cannot be loaded safely, and come back as dictionaries.
_SAFE_MAPPINGS = collections.OrderedDict, collections.Counter


def key_of(path: KeyPath) -> str:
    return ".".join(map(str, path))


def outline_path(path: KeyPath) -> KeyPath:
    return "outline", key_of(path)


def flatten(value: Any, path: KeyPath, add: Callable[[KeyPath, Any], str]) -> Outline:
    """Call `add` with each leaf, and return the outline made of the keys that it returns."""
    if isinstance(value, Mapping):
        kind: Any = type(value) if type(value) in _SAFE_MAPPINGS else dict
        return kind({k: flatten(inner, (*path, str(k)), add) for k, inner in value.items()})
    if _is_split(value):
        inners = (flatten(inner, (*path, at), add) for at, inner in enumerate(value))
        return list(inners) if isinstance(value, list) else tuple(inners)
    return add(path, value)


def restore(outline: Outline, leaf: Callable[[str], Any]) -> Any:
    if isinstance(outline, str):
        return leaf(outline)
    if isinstance(outline, dict):
        return type(outline)({key: restore(inner, leaf) for key, inner in outline.items()})
    return outline and type(outline)(restore(inner, leaf) for inner in outline)


def leaves(value: Any, around: tuple[int, ...] = ()) -> Iterator[Any]:
    """The leaves of nested containers. `around` has the ids of the outer ones, to skip cycles."""
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            if id(inner) not in around:
                yield from leaves(inner, (*around, id(value)))
    else:
        yield value


def _is_split(value: Any) -> bool:
    """Whether a list or tuple is saved as one entry for each element, and not as one object.

    Lists follow torch's rule. A tuple is split only if it contains a distributed tensor.
    """
    if isinstance(value, list):
        return any(isinstance(inner, Mapping | Tensor) or _is_split(inner) for inner in value)
    return type(value) is tuple and any(map(is_distributed, leaves(value)))


def pack(value: Any, name: str) -> bytes:
    """The bytes of `torch.save(value)`. Raises if `unpack` could not load them."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, inner: Any) -> Any:
            if isinstance(inner, DTensor):
                raise CheckpointError(
                    f"{name} holds a DTensor of shape {tuple(inner.shape)}, of which only one "
                    "rank's part would be saved. Make it a buffer of a module that you save, or "
                    "give its full_tensor()."
                )
            return NotImplemented

    buffer, module = io.BytesIO(), types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    try:
        torch.save(value, buffer, module)
        unpack(buffer.getvalue())
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"{name} holds an object that could only be loaded by running code from the file. Use "
            "tensors, numbers, strings and containers of them, or allow its class with "
            "torch.serialization.add_safe_globals()."
        ) from error
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    with contextlib.suppress(pickle.UnpicklingError):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    # `safe_globals` removes its arguments on exit, so leave out those that the user has allowed.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([g for g in _numpy_globals() if g not in allowed]):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


@functools.cache
def _numpy_globals() -> list[Any]:
    """The globals that unpickling numpy's numbers and numeric arrays needs."""
    kinds = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}
    builders = [value.__reduce__()[0] for value in (np.float64(0), np.zeros(0))]
    return [bytes, np.dtype, np.ndarray, *builders, *kinds]


def fingerprint(value: Any) -> int:
    """A hash that is equal for equal values in any process, unlike a hash of their pickles."""
    if isinstance(value, Tensor) and parts.is_dense(value):
        plain = parts.whole(value)
        value = f"{plain.dtype} {plain.shape} {xxhash.xxh3_64_intdigest(host_bytes(plain))}"
    elif isinstance(value, Tensor):
        value = pack(value.cpu(), "a tensor")
    elif isinstance(value, Mapping):
        value = sorted(map(fingerprint, value.items()))
    elif isinstance(value, set | frozenset):
        value = sorted(map(fingerprint, value))
    elif isinstance(value, list | tuple):
        value = [fingerprint(inner) for inner in value]
    return xxhash.xxh3_64_intdigest(pickle.dumps(value))
