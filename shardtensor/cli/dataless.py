"""Running real code on tensors that have a size and no memory.

[Note: dataless tensors]
`shardtensor plan` measures a step of a 70B model by running it, in seconds and on a laptop. Torch's
fake tensors are not enough for that. They are a subclass, so libraries take other code paths for
them, and they have no values, so code cannot look at a mask or a position.

So fake tensors are used only to find the shapes, strides and dtypes of an operator's results. The
results themselves are "dataless": plain CPU tensors that all point into one read-only mapping of
zeros, and for which nothing is computed. Small results, such as indices, masks and scalars, get
real memory, and are computed if their operands are real too.
"""

import ctypes
import functools
import itertools
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor.operands import tensors_in
from shardtensor.tensor.sharded_tensor import ShardedTensor

# The size of the mapping of zeros, which takes address space but no memory.
_MOST_ZEROS = 1 << 40
_MOST_READ_BYTES = 256 << 20
_MOST_REAL_FLOATS = 256
_MOST_REAL_BYTES = 64 << 20
_GROUPED_MM = torch.ops.aten._grouped_mm.default


class _Spec(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> "_Spec":
        return _Spec(tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def span(self) -> int:
        steps = ((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
        return 0 if 0 in self.shape else 1 + sum(steps)

    @property
    def is_small(self) -> bool:
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return self.span <= _MOST_REAL_FLOATS
        return self.span * self.dtype.itemsize <= _MOST_REAL_BYTES


class _Operand(NamedTuple):
    """A result that is one of the operator's operands, as that of an in-place operator is."""

    position: int


class DatalessMode(internals.DispatchMode):
    """Makes large results dataless. `on_call` gets each operator's operands and results."""

    computes_values = False

    def __init__(self, on_call: Callable[[list[Tensor], list[Tensor]], None]) -> None:
        super().__init__()
        self._on_call, self._fake = on_call, internals.fake_mode()
        self._results: dict[Any, Any] = {}
        self._serial = itertools.count()

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, ShardedTensor) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        with internals.without_torch_functions():
            if op.is_view or op.namespace == "profiler":
                return op(*args, **kwargs)
            operands = tensors_in(args, kwargs)
            result = self._run(op, args, kwargs, operands)
            self._on_call(operands, tensors_in((result,), {}))
        return result

    def _run(self, op: Op, args: Args, kwargs: Kwargs, operands: list[Tensor]) -> Any:
        if op.namespace == "c10d":  # even the fake process group copies
            return op(*_map(Tensor, lambda tensor: tensor.new_empty(0), args))
        key = op, _map((Tensor, int, float), _key_of, (args, tuple(kwargs.items())), tuple)
        if key not in self._results:
            self._results[key] = self._describe(op, args, kwargs)
        outline, are_small = self._results[key]
        if outline is _RUN or (are_small and not any(map(_is_dataless, operands))):
            return op(*args, **kwargs)
        result = _map((_Spec, _Operand), functools.partial(self._make, operands), outline)
        if op is torch.ops.aten.topk.default and not _is_dataless(chosen := result[1]):
            # Make an MoE router spread its tokens evenly over the experts.
            choices = args[0].shape[args[2] if len(args) > 2 else -1]
            chosen.copy_(torch.arange(chosen.numel()).view(chosen.shape) % choices)
        return result

    def _describe(self, op: Op, args: Args, kwargs: Kwargs) -> tuple[Any, bool]:
        """The results' `_Spec`s, or `_RUN` to run the operator, and whether all are small."""
        if torch.Tag.inplace_view in op.tags:
            return _RUN, True
        with self._fake:
            args, pairs = _map(Tensor, _fake_like, (args, tuple(kwargs.items())))
            operands = tensors_in(args, dict(pairs))
            try:
                result = _FAKE_KERNELS.get(op, op)(*args, **dict(pairs))
            except RuntimeError:
                if not _NEEDS_VALUES.intersection(op.tags) or not all(map(_is_readable, operands)):
                    raise
                return _RUN, True
        positions = {id(tensor): _Operand(at) for at, tensor in enumerate(operands)}
        new = [tensor for tensor in tensors_in((result,), {}) if id(tensor) not in positions]
        if {t.untyped_storage() for t in new} & {t.untyped_storage() for t in operands}:
            return _RUN, True  # a view, although the schema does not say so
        outline = _map(Tensor, lambda t: positions.get(id(t)) or _Spec.of(t), result)
        return outline, all(_Spec.of(tensor).is_small for tensor in new)

    def _make(self, operands: list[Tensor], part: _Spec | _Operand) -> Tensor:
        if isinstance(part, _Operand):
            return operands[part.position]
        if part.is_small:
            return torch.empty_strided(part.shape, part.stride, dtype=part.dtype).zero_()
        # Give each tensor another address, since code compares addresses to find tied weights.
        address = _zeros()[0] + 64 * (next(self._serial) % (1 << 20))
        memory = (ctypes.c_char * (part.span * part.dtype.itemsize)).from_address(address)
        flat = torch.frombuffer(memory, dtype=part.dtype)
        return flat.set_(flat.untyped_storage(), 0, part.shape, part.stride)


def _grouped_mm(first: Tensor, second: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`_grouped_mm` for any float dtype. Its fake kernel takes only bfloat16, unlike the real."""
    return _GROUPED_MM(first.bfloat16(), second.bfloat16(), *args, **kwargs).to(first)


_FAKE_KERNELS: dict[Op, Any] = {_GROUPED_MM: _grouped_mm}
_RUN = object()
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@functools.cache
def _zeros() -> tuple[int, mmap.mmap]:
    """The address of the mapping of zeros, and the object that keeps it alive."""
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    size = _MOST_ZEROS if allowed == resource.RLIM_INFINITY else min(allowed // 8, _MOST_ZEROS)
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)
    return np.frombuffer(mapping, np.uint8).ctypes.data, mapping


def _is_dataless(tensor: Tensor) -> bool:
    start, mapping = _zeros()
    return 0 <= tensor.untyped_storage().data_ptr() - start < len(mapping)


def _is_readable(tensor: Tensor) -> bool:
    return _Spec.of(tensor).span * tensor.itemsize <= _MOST_READ_BYTES


def _key_of(value: Tensor | float) -> Any:
    """A cache key. It has a number's type, since 1, 1.0 and True give different dtypes."""
    return _Spec.of(value) if isinstance(value, Tensor) else (type(value), value)


def _fake_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _map(kind: Any, function: Callable[[Any], Any], value: Any, sequence: Any = None) -> Any:
    """Apply a function to the parts of one kind, inside lists and tuples."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return (sequence or type(value))(_map(kind, function, part, sequence) for part in value)
    return value
