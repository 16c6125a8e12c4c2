"""The whole, plain parameter that a wrapped module holds in forward and backward.

[Note: unsharded parameters]
Model code expects `self.weight` to be one object that has attributes and takes writes, while
kernels need plain memory. So each sharded parameter has one `UnshardedParameter` for its lifetime,
which shares its attribute dictionary. While its unit (the parameters that are gathered together) is
unsharded, this object gets gathered memory and takes the sharded parameter's place in the module.
At other times it forwards every operation to the sharded parameter.
"""

import copy
import functools
import warnings
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardtensor import internals
from shardtensor.comm import process
from shardtensor.tensor.base import Sharded, Unsharded, plain_class, user_attributes
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.stand_in import StandIn
from shardtensor.training import copies, membership
from shardtensor.training.copies import WholeCopy
from shardtensor.training.watched import Watched, watch_view


class ParameterHolder(Protocol):
    """The `UnshardedUnit` that gave a parameter its memory. It runs under the user's modes."""

    # Other entries of `_parameters` that forward has assigned an unsharded parameter to.
    other_places: list[tuple[dict[str, Any], str, Unsharded]]

    def copy_for(self, parameter: Unsharded) -> WholeCopy: ...
    def assign(self, parameter: Unsharded, values: Tensor) -> None: ...
    def linked_alias(self, parameter: Unsharded) -> Tensor: ...


def _of_sharded(name: str) -> Any:
    """A property that forwards to the sharded parameter."""

    def get(self: Unsharded) -> Any:
        # The compiler looks at the gradients of its inputs, and cannot trace a sharded one.
        return None if internals.is_compiler_running() else getattr(self.sharded, name)

    return property(get, lambda self, value: setattr(self.sharded, name, value))


class _SharesGradient(Unsharded):
    __slots__ = ()
    grad = _of_sharded("grad")
    register_hook = _of_sharded("register_hook")
    register_post_accumulate_grad_hook = _of_sharded("register_post_accumulate_grad_hook")
    retain_grad = _of_sharded("retain_grad")


class UnshardedParameter(Watched, _SharesGradient):
    """See [Note: unsharded parameters], and [Note: watched weights] in `watched.py`."""

    __slots__ = ()
    holder: ParameterHolder

    # To the user it is a leaf. Only the compiler sees the `grad_fn` that leads to the shards.

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        is_compiler = torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()
        return internals.get_grad_fn(self) if is_compiler else None

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.grad_fn is None

    @property
    def output_nr(self) -> int:  # type: ignore[override]
        return 0

    @property
    def _dynamo_static_input_type(self) -> str | None:
        """The compiler reads this from each graph input, so CUDA graphs are turned off here."""
        if internals.compile_without_cuda_graphs():
            warnings.warn(
                "A sharded model is compiled without CUDA graphs: its gathered weights are at new "
                'addresses in each call, so mode="reduce-overhead" would record without end.',
                stacklevel=1,
            )
        return vars(self).get("_dynamo_static_input_type")

    @_dynamo_static_input_type.setter
    def _dynamo_static_input_type(self, kind: str) -> None:
        vars(self)["_dynamo_static_input_type"] = kind

    def view_as(self, other: Tensor) -> Tensor:
        # `get_gradient_edge` finds a leaf's node by `t.view_as(t)`. That must be a node that leads
        # to the sharded parameter, which all uses of the weight reach.
        if other is not self or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return super().view_as(other)
        return self.holder.linked_alias(self)

    @property
    def data(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(getattr)(self, "data")
        with internals.outside_user_modes():
            (whole := self.holder.copy_for(self)).expose()
            alias = internals.get_plain_data(self)
        # With torch functions off, the caller is inside an operator, as a dispatch mode is.
        if internals.are_subclass_functions_on():
            watch_view(alias, whole)
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(_assign_from_graph)(self, values)
        else:
            self.holder.assign(self, values)

    def requires_grad_(self, requires_grad: bool = True) -> "UnshardedParameter":
        self.sharded.requires_grad_(requires_grad)
        if (unit := membership.unit_of(self.sharded._store)) is not None:
            unit.follow_requires_grad(self.sharded)
        return self

    # Torch's own setter would raise, since to autograd this is not a leaf.
    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type, attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = copy.deepcopy(self._for_saving(), memo)
        if isinstance(result, ShardedTensor):  # forward may call the copy, under the same policy
            result._store.membership = self.sharded._store.membership
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_saving().__reduce_ex__(protocol)

    def _for_saving(self) -> Tensor:
        with internals.without_torch_functions():
            if self.dtype is not self.sharded.dtype:
                return self.sharded
            plain = nn.Parameter(internals.get_plain_data(self).clone(), self.requires_grad)
        vars(plain).update(user_attributes(self))
        return plain


class RoundedParameter(UnshardedParameter):
    """One that the precision policy has cast down. See [Note: rounded weights] in `rounding.py`."""

    __slots__ = ()
    is_rounded = True


class ReshardedParameter(StandIn, _SharesGradient):  # type: ignore[misc]
    """The object's class between calls, for code that still refers to it.

    See [Note: stand-ins] in `tensor/stand_in.py`.
    """

    __slots__ = ()
    data = _of_sharded("data")

    def shards(self, func: object = None) -> Any:
        return self.sharded


def _assign_from_graph(parameter: UnshardedParameter, values: Tensor) -> None:
    """Refuse a rounded parameter: compiled code may have computed `values` from rounded weights."""
    if parameter.is_rounded:
        copies.refuse_rounded_write(parameter.sharded._store, parameter.dtype)
    parameter.holder.assign(parameter, values)


def make_for(parameter: Sharded) -> UnshardedParameter:
    plain: Any = internals.make_subclass(resharded_class(parameter), parameter._store.allocate(0))
    plain.__dict__, plain.sharded, plain.holder = vars(parameter), parameter, None
    return plain


def resharded_class(parameter: Sharded) -> type[Unsharded]:
    return _class_like(ReshardedParameter, plain_class(parameter))


def unsharded_class(parameter: Sharded, is_rounded: bool) -> type[Unsharded]:
    kind = RoundedParameter if is_rounded else UnshardedParameter
    return _class_like(kind, plain_class(parameter))


@functools.cache
def _class_like(kind: type[Unsharded], plain: type) -> type[Unsharded]:
    """A class of this `kind` for a parameter whose own class is `plain`."""
    if plain in (Tensor, nn.Parameter):
        return kind
    return type(plain.__name__, (kind, plain), {})


@process.changes_torch
def follow_assignments() -> list[process.Undo]:
    """Make a module that is assigned an unsharded parameter hold the sharded one after the call."""
    return [register_module_parameter_registration_hook(_on_assignment).remove]


def _is_remade(new: Any, held: Any) -> bool:
    """Whether `new` is only a new object on a frozen weight's memory, as bitsandbytes makes."""
    if not isinstance(held, Unsharded) or held.holder is None or isinstance(new, ShardedTensor):
        return False
    if type(new) is not plain_class(held.sharded) or new.requires_grad or held.requires_grad:
        return False
    with internals.without_torch_functions():
        return new.is_set_to(held)


def _on_assignment(module: nn.Module, name: str, parameter: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_on_assignment)(module, name, parameter)
    held = module._parameters.get(name)
    if isinstance(held, Sharded) and held is not parameter:
        held._store.drop_plan()
    if not isinstance(parameter, Unsharded):
        return held if _is_remade(parameter, held) else None
    if parameter.holder is None:
        return parameter.sharded
    parameter.holder.other_places.append((module._parameters, name, parameter))
    return None
