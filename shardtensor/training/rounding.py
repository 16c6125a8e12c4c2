"""Keeping a precision policy's rounding out of the shards.

[Note: rounded weights]
Under a bfloat16 policy, forward sees rounded copies of float32 weights. A moving average that was
computed from those would never move. So a write to such a weight is made on its shards, from the
shards of the weights that it reads. A tensor that forward computes from weights gets a `Recipe`, a
record of how it was computed. If the tensor is written to a weight or saved, the recipe is replayed
on the exact weights. A recipe holds copies of its other inputs, and never replays a random draw. So
a tensor that needs one is saved as forward has used it, and cannot be written to a weight.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from shardtensor import internals, layout
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, Unsharded, sharded_of
from shardtensor.tensor.functions import facts_of
from shardtensor.tensor.operands import activation_dtypes, replace, tensors_in
from shardtensor.tensor.storage import Storage
from shardtensor.training import copies, membership

# The attribute that holds a tensor's recipe, its index among the results, and its version counter.
RECIPE = "_shardtensor_recipe"


class Recipe:
    """A recorded call of a torch function. Make it before the call, with torch functions off."""

    def __init__(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self.stores: set[Storage] = set()
        self.depth = 1
        self._func, self._results = func, []  # type: ignore[var-annotated]
        self._args, self._kwargs = replace(Tensor, self._ingredient, args, kwargs)

    def result(self, position: int) -> Tensor:
        if not self._results:
            args, kwargs = replace(functools.partial, lambda get: get(), self._args, self._kwargs)
            if writes := facts_of(self._func).writes:
                args = *replace(Tensor, Tensor.clone, args[:1], {})[0], *args[1:]
            with _OnlyPure(self):
                result = self._func(*args, **kwargs)
            self._results = tensors_in(args[:1] if writes else (result,))
        return self._results[position]

    def refuse(self, error: type[UnsupportedError] = UnsupportedError) -> NoReturn:
        raise error(
            f"Forward writes or saves values that come from a rounded copy of "
            f"{min(store.name for store in self.stores)}, and they cannot be computed from its "
            "exact values: a tensor on the way has changed, or an operator on the way draws random "
            "numbers or is none of torch's. Add noise as `w + torch.randn_like(w)`, use no "
            "in-place operators on the way, or write outside forward."
        )

    def _ingredient(self, tensor: Tensor) -> "functools.partial[Tensor]":
        if RECIPE in vars(tensor):
            recipe, position, writes = vars(tensor)[RECIPE]
            self.stores |= recipe.stores
            self.depth = max(self.depth, recipe.depth + 1)
            if writes != internals.write_count(tensor):
                return functools.partial(recipe.refuse)
            return functools.partial(recipe.result, position)
        is_weight = isinstance(tensor, Sharded) or getattr(tensor, "is_rounded", False)
        shards = tensor if isinstance(tensor, Sharded) else copies.shards_of(tensor)
        if not is_weight or shards is None:
            return functools.partial(self._plain, tensor.detach().clone())
        store = shards._store
        self.stores.add(store)
        return functools.partial(self._weight, store, shards._window, store.digest.version)

    def _weight(self, store: Storage, window: layout.Window, version: int) -> Tensor:
        if store.digest.version != version:
            self.refuse()
        return layout.view_in(window, copies.gather_whole(store, "a write in forward"))

    def _plain(self, tensor: Tensor) -> Tensor:
        dtype = next(iter(self.stores)).dtype
        is_narrow = tensor.is_floating_point() and tensor.itemsize < dtype.itemsize
        return tensor.to(dtype) if is_narrow else tensor


class _CannotRepeat(UnsupportedError):
    pass


class _OnlyPure(internals.DispatchMode):
    """Refuses random and custom operators in a replay. `gumbel_softmax`, say, draws internally."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self._recipe = recipe

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
            self._recipe.refuse(_CannotRepeat)
        return op(*args, **(kwargs or {}))


def exact_values(tensor: Tensor, *, may_be_noise: bool = False) -> Tensor:
    """The values that a tensor would have without the precision policy, if it has a recipe."""
    if RECIPE not in vars(tensor):
        return tensor
    recipe, position, writes = vars(tensor)[RECIPE]
    with internals.outside_user_modes(), contextlib.suppress(*[_CannotRepeat] * may_be_noise):
        is_current = writes == internals.write_count(tensor)
        return recipe.result(position) if is_current else recipe.refuse()
    return tensor


def as_stored(values: Tensor, store: Storage) -> Tensor:
    """Convert values from forward's dtype and device back to those of the shards."""
    if values.dtype is membership.cast_dtype(store):
        values = values.to(store.dtype)
    return values.to(store.device) if values.device == membership.offload_device(store) else values


def outermost_call() -> Any:
    """The `Call` at whose end recipes are forgotten."""
    calls: list[Any] = [current.call for current in scope.outwards() if current.call is not None]
    wrapped = [call for call in calls if call.unit is not None]
    return (wrapped or calls or [None])[-1]


def settle_before_write(store: Storage) -> None:
    """Replay the recipes that read `store` before it changes, as for a backup of a weight."""
    if (call := outermost_call()) is not None:
        alive = [tensor for reference in call.derived if (tensor := reference()) is not None]
        for tensor in alive:
            if RECIPE in vars(tensor) and store in vars(tensor)[RECIPE][0].stores:
                with contextlib.suppress(UnsupportedError):  # it may never be needed
                    exact_values(tensor)


def apply_policy(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, torch.dtype | None]:
    """Apply the precision policy to a call that uses weights outside their module's forward.

    Returns the arguments with the activations cast, and the dtype to cast the weights to, if any.
    """
    tensors = tensors_in(args, kwargs)
    stores = (t._store for t in tensors if isinstance(t, Sharded))
    store = next(filter(membership.cast_dtype, stores), None)
    if store is None or (unit := membership.unit_of(store)) is None:
        return args, kwargs, None
    dtype, found = membership.cast_dtype(store), activation_dtypes(tensors)
    if found == {dtype}:  # as for a loss that is computed after forward
        return args, kwargs, dtype
    is_forward = (current := scope.innermost()) is not None and not current.is_editing
    if not is_forward or (found and not unit.precision.cast_forward_inputs):
        return args, kwargs, None
    cast = replace(Tensor, lambda t: t.to(dtype) if activation_dtypes([t]) else t, args, kwargs)
    return *cast, dtype


def put_shards_in_state_dict(
    module: nn.Module, state: dict[str, Any], prefix: str, _: object
) -> None:
    for name, parameter in module._parameters.items():
        is_rounded = isinstance(parameter, Unsharded) and getattr(parameter, "is_rounded", False)
        if is_rounded and prefix + name in state:
            shards = sharded_of(parameter)
            state[prefix + name] = shards if state[prefix + name] is parameter else shards.detach()
