"""Finding the plain tensors inside quantised weights.

[Note: quantised weights]
The quantisation library's own object stays in the module, with its class, shape and attributes. The
tensors inside it, its *parts*, are each sharded in place, and gathered for forward like any other
parameter. So the library's kernels, state dicts and conversions run unchanged. A tensor subclass
names its parts through `__tensor_flatten__`. bitsandbytes has no such protocol, so its parts are
listed here.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardtensor.tensor.base import Sharded, Unsharded
from shardtensor.tensor.gradients import is_ranks_own

# By parameter class: attribute paths from the module. A leading dot starts at the parameter.
_PARTS = {
    "bitsandbytes.nn.modules.Params4bit": [
        ".quant_state.absmax",
        ".quant_state.code",
        ".quant_state.offset",
        ".quant_state.state2.absmax",
        ".quant_state.state2.code",
    ],
    # The first forward moves `CB` and `SCB` from the weight to the module's `state`.
    "bitsandbytes.nn.modules.Int8Params": [".CB", ".SCB", "state.CB", "state.SCB"],
}


class Slot(NamedTuple):
    """Where a parameter or a part is stored. The tensor may change, so each use looks it up."""

    owner: nn.Module
    name: str
    # For a part: the attributes that lead from `owner` to the object that has it as `name`.
    path: tuple[str, ...] = ()

    @property
    def table(self) -> dict[str, Any]:
        return self.lookups()[-1][0]

    def lookups(self) -> list[tuple[dict[str, Any], str]]:
        """Return each (dictionary, key) on the way from the module to the tensor."""
        # `_parameters` may be a per-thread view of the `shared` table. See [Note: other threads].
        table = getattr(self.owner._parameters, "shared", self.owner._parameters)
        if self.path and table.get(self.path[0]) is None:
            table = vars(self.owner)
        found = []
        for key in (*self.path, self.name):
            found.append((table, key))
            table = getattr(table.get(key), "__dict__", {})
        return found

    @property
    def tensor(self) -> Any:
        return self.table.get(self.name)

    def __str__(self) -> str:
        return ".".join((*self.path, self.name))


def is_quantised(parameter: Any) -> bool:
    return _listed_parts(parameter.__class__) is not None or is_wrapper(parameter)


def is_wrapper(tensor: Any) -> bool:
    """Whether `tensor` is a wrapper subclass, which has no memory but that of its parts."""
    return _is_wrapper_class(tensor.__class__)


def slots_of(owner: nn.Module, name: str) -> list[Slot]:
    """Return the slots in which a parameter has tensors, or may get them later."""
    parameter: Any = owner._parameters[name]
    if is_wrapper(parameter):
        return [Slot(owner, path[-1], (name, *path[:-1])) for path, _ in inner_tensors(parameter)]
    paths = (path.split(".") for path in _listed_parts(parameter.__class__) or ())
    return [Slot(owner, name), *(Slot(owner, p[-1], (p[0] or name, *p[1:-1])) for p in paths)]


def has_whole_parts(owner: nn.Module, name: str) -> bool:
    slots = slots_of(owner, name) if is_quantised(owner._parameters.get(name)) else ()
    return any(not isinstance(slot.tensor, Sharded | Unsharded | None) for slot in slots)


def inner_tensors(wrapper: Any) -> Iterator[tuple[tuple[str, ...], Tensor]]:
    for name in wrapper.__tensor_flatten__()[0]:
        if is_wrapper(inner := getattr(wrapper, name)):
            yield from (((name, *path), tensor) for path, tensor in inner_tensors(inner))
        else:
            yield (name,), inner


def named_tensors(module: nn.Module, *, with_own: bool = False) -> list[tuple[str, Tensor]]:
    """Like `named_parameters()`, plus quantised parts. Skips `is_ranks_own` unless `with_own`."""
    found: dict[int, tuple[str, Tensor]] = {}
    for path, owner in module.named_modules():
        for name, parameter in owner._parameters.items():
            is_wanted = parameter is not None and (with_own or not is_ranks_own(parameter))
            for slot in slots_of(owner, name) if is_wanted else ():
                if (tensor := slot.tensor) is not None:
                    found.setdefault(id(tensor), (f"{path}.{slot}".lstrip("."), tensor))
    return list(found.values())


@functools.cache
def _is_wrapper_class(kind: type) -> bool:
    is_other = issubclass(kind, Sharded | Unsharded | DTensor)
    return not is_other and hasattr(kind, "__tensor_flatten__")


@functools.cache
def _listed_parts(kind: type) -> list[str] | None:
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    return next((_PARTS[name] for name in names if name in _PARTS), None)
