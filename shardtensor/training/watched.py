"""Seeing the torch functions that are called on gathered weights, and no others.

[Note: watched weights]
An unsharded parameter (the whole one that a module holds during its call) has a
`__torch_function__`, to handle these cases:
- `autograd.grad` asks for its gradient, summed over all uses. See [Note: the link] in
`autograd/link.py`.
- Autocast copies it. See [Note: saved weights] in `autograd/saved.py`.
- The model takes a view of it, and holds on to that. See [Note: kept views] in `kept_views.py`.
- A precision policy has rounded it, and it is written to. See [Note: rounded weights] in
`rounding.py`.
- An RNN's `flatten_parameters()` would move it out of the gathered memory.

Its views are watched too, until the reshard. If it is rounded, so are the tensors computed from it,
until one is combined with an activation. Each of those has a `Recipe` for its exact values.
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
from shardtensor.training.autograd.weight_functions import FunctionWatch
from shardtensor.training.copies import WholeCopy
from shardtensor.training.rounding import RECIPE, Recipe

Function = Callable[..., Any]

# An activation with a weight's shape gets a recipe too. This limits the chain that it keeps alive.
_LONGEST_RECIPE = 48
_LOOKUPS = {torch.nn.functional.embedding, torch.nn.functional.embedding_bag, torch.embedding}
_LAYERS = {
    getattr(torch.nn.functional, name)
    for name in ("linear", "conv1d", "conv2d", "conv3d", "layer_norm", "rms_norm", "group_norm")
}
_JOINS = {torch.cat, torch.concat, torch.stack}
# These write to their first argument, and have no operator's schema to say so.
_WRITERS = {dist.all_reduce, dist.broadcast, init.uniform_, init.normal_, init.constant_}
_WRITERS |= {init.kaiming_uniform_}


# The attribute of a view on which `data_ptr()` has been called.
ADDRESS_WAS_TAKEN = "_shardtensor_address_was_taken"
_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


class Watched(FromShards):
    """A mixin, which must come before the tensor class among the bases."""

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
        if (special := _SPECIAL.get(func)) is not None:
            return special(func, *args, **kwargs)
        is_rounded, facts = cls.is_rounded, facts_of(func)
        call = functools.partial(super().__torch_function__, func, types)  # type: ignore[misc]
        if is_mixed := len(types) > 1:
            is_rounded = any(getattr(kind, "is_rounded", False) for kind in types)
            is_mixed = any(not issubclass(kind, Watched) for kind in {*types} - {Tensor})
            call = functools.partial(_call_unwatched, func) if is_mixed else call
        may_write = facts.writes or kwargs or func in _WRITERS
        if is_rounded and may_write and (targets := _targets(func, args, kwargs)):
            return _write(call, func, targets, args, kwargs)
        if internals.is_any_autocast_on() and not is_mixed and (saving := Saving.innermost()):
            result = saving.run(call, (args, kwargs), {})
        else:
            result = call(args, kwargs)
        if FunctionWatch.current is not None and func not in _LAYERS:
            FunctionWatch.current.note_result(result, func, tensors_in(args, kwargs))
        # The other subclass saw the operands unwatched, so a recipe that it gave would be wrong.
        for tensor in tensors_in((result,)) if is_mixed and is_rounded and not facts.writes else ():
            if not any(tensor is operand for operand in tensors_in(args, kwargs)):
                _forget_recipe(tensor)
        # Fast path: most calls are a layer's, whose result is an activation and is not watched.
        if not facts.reads_values or (
            is_rounded and not (func in _LAYERS and args and type(args[0]) is Tensor)
        ):
            follow_results(result, func, args, kwargs, is_rounded=is_rounded)
        return result


def _leave_unflattened(func: Function, weights: list[Tensor], *_: Any, **__: Any) -> Tensor:
    return weights[0].new_empty(0)


def _hand_out_memory(func: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Handle `.data` of a view, or a numpy array. Torch does not count the writes to those."""
    if RECIPE in vars(tensor) and func == _GET_DATA:
        return tensor.detach()  # unlike `.data`, this shares the version counter
    with internals.without_subclass_functions():
        result = func(tensor, *args, **kwargs)
    with internals.outside_user_modes():
        if isinstance(found := copies.marked(tensor), WholeCopy):
            found.expose()
            if isinstance(result, Tensor):
                watch_view(result, found)
            elif not found.is_on_shards and tensor.is_cpu:
                found.arrays += (weakref.ref(result),)
    return result


def _take_address(func: Function, tensor: Tensor) -> int:
    if isinstance(tensor, WatchedView):
        vars(tensor)[ADDRESS_WAS_TAKEN] = True
    with internals.without_subclass_functions():
        return func(tensor)


def _assign_data(func: Function, tensor: Tensor, values: Tensor) -> None:
    _forget_recipe(tensor)
    with internals.without_subclass_functions():
        func(tensor, values)


_SPECIAL: dict[Any, Function] = {
    **torch_function.DIFFERENTIATING,
    internals.flatten_rnn_weights: _leave_unflattened,
    **dict.fromkeys([_GET_DATA, Tensor.numpy, Tensor.__array__], _hand_out_memory),
    Tensor.data_ptr: _take_address,
    _SET_DATA: _assign_data,
}


class _Plain(Tensor):
    __torch_function__: Any = internals.no_torch_function


class WatchedView(Watched, _Plain):
    """A view of a gathered weight."""

    @property
    def _is_param(self) -> bool:
        # A compiled graph runs with torch functions off. At its first call it refuses unknown
        # tensor subclasses, unless they are parameters.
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


class _Rounded(WatchedView):
    """A view of a rounded weight, or a tensor with a `Recipe`."""

    is_rounded = True


def watch_view(view: Tensor, of: WholeCopy) -> None:
    view.__class__ = _Rounded if of.is_rounded else WatchedView
    of.views.append(weakref.ref(view))


def follow_results(
    result: Any, func: Function, args: Args, kwargs: Kwargs, *, is_rounded: bool = True
) -> None:
    """Watch the results that are views of weights, or are computed from rounded weights."""
    results = [result] if type(result) is Tensor else tensors_in((result,))
    if not results:
        return
    with internals.without_torch_functions():
        operands, recipe, facts = tensors_in(args, kwargs), None, facts_of(func)
        is_followed = is_rounded and not facts.is_like and func not in _LOOKUPS
        for position, tensor in enumerate(results):
            if type(tensor) is not Tensor:
                continue
            if not facts.reads_values and isinstance(found := copies.marked(tensor), WholeCopy):
                watch_view(tensor, found)
            elif is_followed and _is_derived(tensor, func, operands):
                recipe = recipe or Recipe(func, args, kwargs)
                if not any(tensor is operand for operand in operands):
                    _give_recipe(tensor, recipe, position)


def _is_derived(result: Tensor, func: Function, operands: list[Tensor]) -> bool:
    """Whether a result looks like a function of weights rather than an activation."""
    shape, has_weights, has_activations = result.shape, False, False
    for operand in operands:
        if getattr(operand, "is_rounded", False) or isinstance(operand, Sharded):
            has_weights = True
            if operand.shape == shape and 0 not in operand.stride():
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
        if func in _WRITERS:  # torch does not count these writes, which outdate the recipes
            torch.autograd.graph.increment_version([t for t in targets if RECIPE in vars(t)])
        return result
    exact = functools.partial(_exact, is_for_weight=any(map(_is_weight, targets)))
    new_args, new_kwargs = replace(Watched, exact, args, kwargs)
    result = func(*new_args, **new_kwargs)
    with internals.without_torch_functions():
        for target in targets:
            if isinstance(target, _Rounded) and (found := copies.marked(target)) is not None:
                torch.autograd.graph.increment_version(target)
                found.ignore_counted_writes()
    return targets[0] if isinstance(result, Tensor) else result


def _is_weight(tensor: Tensor) -> bool:
    is_gathered = getattr(tensor, "is_rounded", False) and RECIPE not in vars(tensor)
    return is_gathered or isinstance(tensor, Sharded)


def _takes_exact_values(target: Tensor, rounded: list[Tensor]) -> bool:
    """Whether `target` needs exact values: a weight does, and so does a wider tensor like it."""
    if _is_weight(target) or RECIPE in vars(target):
        return _is_weight(target)
    return not target.requires_grad and any(
        t.shape == target.shape
        and t.itemsize < target.itemsize
        and not (t.requires_grad and torch.is_grad_enabled())
        for t in rounded
    )


def _call_unwatched(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call with plain tensors in place of the watched ones, so that another subclass handles it."""
    new_args, new_kwargs = replace(Watched, _unwatched, args, kwargs)
    result = func(*new_args, **new_kwargs)
    return args[0] if args and result is new_args[0] else result


def _exact(tensor: Any, *, is_for_weight: bool = False) -> Tensor:
    if RECIPE in vars(tensor):
        exact = rounding.exact_values(tensor, may_be_noise=not is_for_weight)
        return _unwatched(tensor) if exact is tensor else exact
    shards = copies.shards_of(tensor) if tensor.is_rounded else None
    return _unwatched(tensor) if shards is None else shards


def _unwatched(tensor: Tensor) -> Tensor:
    with internals.without_torch_functions():
        return tensor.as_subclass(Tensor)
