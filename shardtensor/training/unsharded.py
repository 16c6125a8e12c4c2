"""The whole, plain parameter that a wrapped module holds in forward and backward.

[Note: unsharded parameters]
Model code expects `self.weight` to be one object that has attributes and takes writes, while
kernels need plain memory. So each sharded parameter has one lasting `UnshardedParameter`, which
shares its attribute dictionary. While its unit is in use, it is given gathered memory and takes
the sharded one's place in the module. Afterwards, what is done to it is done to the sharded one.
"""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardtensor import internals
from shardtensor.tensor.base import Unsharded, behind, plain_class, user_attributes
from shardtensor.tensor.operands import replace
from shardtensor.tensor.quantised import Slot as Slot  # pickled models name it here
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.training.watched import Watched


def _of_sharded(name: str) -> Any:
    """A property that is the sharded parameter's."""

    def get(self: Unsharded) -> Any:
        # The compiler looks at the gradients of its inputs, and cannot trace a sharded one.
        return None if torch.compiler.is_compiling() else getattr(self.sharded, name)

    return property(get, lambda self, value: setattr(self.sharded, name, value))


class _Lasting(Unsharded):
    __slots__ = ()
    grad = _of_sharded("grad")
    register_hook = _of_sharded("register_hook")
    register_post_accumulate_grad_hook = _of_sharded("register_post_accumulate_grad_hook")
    retain_grad = _of_sharded("retain_grad")


class UnshardedParameter(_Lasting):
    """See [Note: unsharded parameters]."""

    __slots__ = ()

    # Its history only leads to the sharded parameter, but the compiler must know of it.

    @property
    def grad_fn(self) -> Any:  # type: ignore[override]
        return internals.get_grad_fn(self) if torch.compiler.is_compiling() else None

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return self.grad_fn is None

    @property
    def output_nr(self) -> int:  # type: ignore[override]
        return 0

    @property
    def _dynamo_static_input_type(self) -> str | None:
        """The compiler asks this of each input of a graph, for the sake of CUDA graphs."""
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
        # This is how `get_gradient_edge` finds the node of a leaf, which all its uses reach.
        if other is not self or torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return super().view_as(other)
        return self.member.linked_alias()

    @property
    def data(self) -> Tensor:
        return self.member.get_data()

    @data.setter
    def data(self, values: Tensor) -> None:
        self.member.set_data(values)

    def detach(self) -> Tensor:
        if not torch.compiler.is_compiling():
            self.member.expose_on_host()  # numpy can write to the result without being counted
        return super().detach()

    def numpy(self, *, force: bool = False) -> Any:
        self.member.expose_on_host()
        return super().numpy(force=force)

    def requires_grad_(self, requires_grad: bool = True) -> "UnshardedParameter":
        self.sharded.requires_grad_(requires_grad)
        self.member.link_alone()
        return self

    # Autograd would refuse, since to it this is no leaf.
    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type, attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        result = copy.deepcopy(self._for_saving(), memo)
        if isinstance(result, ShardedTensor):  # forward may call the copy, under the same policy
            result._store.in_unit = self.sharded._store.in_unit
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._for_saving().__reduce_ex__(protocol)

    def _for_saving(self) -> Tensor:
        if self.member.copy.dtype is not self.sharded.dtype:
            return self.sharded
        with internals.without_torch_functions():
            plain = nn.Parameter(internals.get_plain_data(self).clone(), self.requires_grad)
        vars(plain).update(user_attributes(self))
        return plain


class WatchedParameter(Watched, UnshardedParameter):
    """See [Note: watched weights]."""

    __slots__ = ()


class RoundedParameter(WatchedParameter):
    """See [Note: rounded weights]."""

    __slots__ = ()
    is_rounded = True


class ReshardedParameter(_Lasting):
    """The same object between calls, for code that has kept it."""

    __slots__ = ()
    data = _of_sharded("data")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = replace(ReshardedParameter, behind, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if func is getattr(Tensor, name, None) and name in vars(ShardedTensor):
            func = getattr(ShardedTensor, name)
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.sharded)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.sharded, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.sharded.__reduce_ex__(protocol)


@functools.cache
def class_like(kind: type[Unsharded], plain: type) -> type[Unsharded]:
    """A class of this `kind` for a parameter whose own class is `plain`."""
    if plain in (Tensor, nn.Parameter):
        return kind
    return type(plain.__name__, (kind, plain), {})


@functools.cache
def follow_assignments() -> None:
    """Any module that is given an unsharded parameter ends up with the sharded one."""
    register_module_parameter_registration_hook(_on_assignment)


def _is_remade(new: Any, held: Any) -> bool:
    """Whether a frozen weight has only been given another object, as by bitsandbytes' `to`."""
    if not isinstance(held, Unsharded) or held.member is None or isinstance(new, ShardedTensor):
        return False
    if type(new) is not plain_class(held.sharded) or new.requires_grad or held.requires_grad:
        return False
    with internals.without_torch_functions():
        return new.is_set_to(held)


def _on_assignment(module: nn.Module, name: str, parameter: Any) -> Any:
    if not isinstance(parameter, Unsharded):
        held = module._parameters.get(name)
        return held if _is_remade(parameter, held) else None
    if parameter.member is None:
        return parameter.sharded
    parameter.member.assigned.append((module._parameters, name))
    return None
