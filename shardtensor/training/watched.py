"""Seeing the torch functions that are called on gathered weights, and no others.

[Note: watched weights]
An unsharded parameter has a `__torch_function__` when one of these may happen to it:
- `autograd.grad` asks for its gradient, which comes from all its uses. See [Note: the link].
- Autocast copies it. See [Note: saved weights].
- It is rounded, and something writes to it. See [Note: rounded weights].
- An RNN's `flatten_parameters()` would move it out of the gathered memory.
For the second and the third, its views are watched too, until the unit lets go of the memory. For
the third, so is what is computed from it until that meets an activation.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import init

from shardtensor import internals
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import torch_function
from shardtensor.tensor.base import FromShards, Sharded
from shardtensor.tensor.functions import facts_of
from shardtensor.tensor.operands import replace, tensors_in
from shardtensor.training import copies, rounding
from shardtensor.training.autograd.saved import Saving
from shardtensor.training.copies import WholeCopy
from shardtensor.training.rounding import RECIPE, Recipe

Function = Callable[..., Any]

# An activation that happens to have a weight's shape keeps at most this many earlier ones alive.
_LONGEST_RECIPE = 48
_LOOKUPS = {torch.nn.functional.embedding, torch.nn.functional.embedding_bag, torch.embedding}
_JOINS = {torch.cat, torch.concat, torch.stack}
# These write to their first argument, and have no operator's schema to say so.
_WRITERS = {dist.all_reduce, dist.broadcast, init.uniform_, init.normal_, init.constant_}
_WRITERS |= {init.kaiming_uniform_}


class Watched(FromShards):
    """Comes before a tensor class among the bases."""

    __slots__ = ()
    is_rounded = False

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            with internals.without_subclass_functions():
                return func(*args, **kwargs)
        if func in torch_function.DIFFERENTIATING:
            return torch_function.DIFFERENTIATING[func](func, *args, **kwargs)
        if func is internals.flatten_rnn_weights:
            return args[0][0].new_empty(0)
        is_rounded, others = cls.is_rounded, []
        if len(types) > 1:
            is_rounded = any(getattr(kind, "is_rounded", False) for kind in types)
            others = [
                kind for kind in types if kind is not Tensor and not issubclass(kind, Watched)
            ]
        call = functools.partial(super().__torch_function__, func, types)  # type: ignore[misc]
        if others:
            call = functools.partial(_call_unwatched, func)
        if is_rounded and (targets := _targets(func, args, kwargs)):
            return _write(call, func, targets, args, kwargs)
        autocasts = internals.is_any_autocast_on()
        if autocasts and not others and (saving := Saving.innermost()) is not None:
            result = saving.run(call, (args, kwargs), {})
        else:
            result = call(args, kwargs)
        if is_rounded or autocasts:
            follow_results(result, func, args, kwargs)
        return result


class _Plain(Tensor):
    __torch_function__: Any = internals.no_torch_function


class _Followed(Watched, _Plain):
    """A view of a gathered weight."""

    @property
    def _is_param(self) -> bool:
        # A compiled graph runs with torch functions off, and refuses unknown classes at its first
        # call, except for those of parameters.
        is_in_graph = not (internals.are_subclass_functions_on() or torch.compiler.is_compiling())
        return is_in_graph or self.__dict__.get("_is_param", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        self.__dict__["_is_param"] = value

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(_unwatched(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(_exact(self).detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _exact(self).detach().__reduce_ex__(protocol)


class _Rounded(_Followed):
    """A view of a rounded weight, or a tensor with a `Recipe`."""

    is_rounded = True


def watch_view(view: Tensor, of: WholeCopy) -> None:
    view.__class__ = _Rounded if of.is_rounded else _Followed
    of.views.append(weakref.ref(view))


def follow_results(result: Any, func: Function, args: Args, kwargs: Kwargs) -> None:
    """Watch the results that are views, and those that rounded weights have gone into."""
    results = [result] if type(result) is Tensor else tensors_in((result,))
    if not results:
        return
    with internals.without_torch_functions():
        operands, recipe, facts = tensors_in(args, kwargs), None, facts_of(func)
        for position, tensor in enumerate(results):
            if type(tensor) is not Tensor:
                continue
            if not facts.reads_values and isinstance(found := copies.marked(tensor), WholeCopy):
                watch_view(tensor, found)
            elif not facts.is_like and func not in _LOOKUPS and _is_derived(tensor, func, operands):
                recipe = recipe or Recipe(func, args, kwargs)
                if not (facts.draws or any(tensor is operand for operand in operands)):
                    _give_recipe(tensor, recipe, position)


def _is_derived(result: Tensor, func: Function, operands: list[Tensor]) -> bool:
    """Whether a result is like a weight, and no activation."""
    has_weights = has_activations = False
    for operand in operands:
        if isinstance(operand, Sharded) or getattr(operand, "is_rounded", False):
            has_weights = True
            if operand.shape == result.shape and 0 not in operand.stride():
                return result.is_floating_point()
        elif operand.dim() and operand.is_floating_point():
            has_activations = func not in _JOINS
    return has_weights and not has_activations and result.is_floating_point()


def _give_recipe(tensor: Tensor, recipe: Recipe, position: int) -> None:
    call = rounding.outermost_call()
    if call is None or not recipe.stores or recipe.depth > _LONGEST_RECIPE:
        _forget_recipe(tensor)
        return
    if not call.derived:
        call.undo.append(functools.partial(_forget_recipes, call.derived))
    call.derived.append(weakref.ref(tensor))
    tensor.__class__ = _Rounded
    vars(tensor)[RECIPE] = recipe, position, internals.write_count(tensor)


def _forget_recipes(references: "list[weakref.ref[Tensor]]") -> None:
    while references:
        if (tensor := references.pop()()) is not None:
            _forget_recipe(tensor)


def _forget_recipe(tensor: Tensor) -> None:
    if vars(tensor).pop(RECIPE, None):
        tensor.__class__ = Tensor


def _targets(func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if func in _WRITERS or facts_of(func).writes or (kwargs and kwargs.get("inplace")):
        return tensors_in(args[:1] or [kwargs.get("tensor")])
    return tensors_in([kwargs["out"]]) if "out" in kwargs else []


def _write(
    call: Function, func: Function, targets: list[Tensor], args: Args, kwargs: Kwargs
) -> Any:
    """Run a function that writes, and has a rounded tensor among its arguments."""
    with internals.without_torch_functions():
        rounded = [t for t in tensors_in(args, kwargs) if getattr(t, "is_rounded", False)]
        is_exact = any(_takes_exact_values(target, rounded) for target in targets)
        is_derived = facts_of(func).writes and all(RECIPE in vars(t) for t in targets)
        recipe = Recipe(func, args, kwargs) if is_derived else None
    if not is_exact:
        result = call(args, kwargs)
        for position, target in enumerate(targets if recipe else ()):
            _give_recipe(target, recipe, position)  # type: ignore[arg-type]
        return result
    new_args, new_kwargs = replace(Watched, _exact, args, kwargs)
    result = func(*new_args, **new_kwargs)
    with internals.without_torch_functions():
        for target in targets:
            if isinstance(target, _Rounded) and (found := copies.marked(target)) is not None:
                torch.autograd.graph.increment_version(target)
                found.overlook_writes()
    return targets[0] if isinstance(result, Tensor) else result


def _takes_exact_values(target: Tensor, rounded: list[Tensor]) -> bool:
    """A weight does, and so does a wider tensor of a weight's shape, such as a buffer."""
    if isinstance(target, Sharded) or getattr(target, "is_rounded", False):
        return RECIPE not in vars(target)
    return not target.requires_grad and any(
        t.shape == target.shape
        and t.itemsize < target.itemsize
        and not (t.requires_grad and torch.is_grad_enabled())
        for t in rounded
    )


def _call_unwatched(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Give another subclass its turn."""
    new_args, new_kwargs = replace(Watched, _unwatched, args, kwargs)
    result = func(*new_args, **new_kwargs)
    return args[0] if args and result is new_args[0] else result


def _exact(tensor: Any) -> Tensor:
    if RECIPE in vars(tensor):
        return rounding.exact_values(tensor)
    shards = copies.shards_of(tensor) if tensor.is_rounded else None
    return _unwatched(tensor) if shards is None else shards


def _unwatched(tensor: Tensor) -> Tensor:
    with internals.without_torch_functions():
        return tensor.as_subclass(Tensor)
