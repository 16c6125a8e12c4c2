"""Finding the copies that a script has made of its model before DDP, such as a moving average.

This is a guess, and a wrong one costs only memory or time: a sharded copy gives the values that a
plain one would. See [Note: copies of a DDP model].
"""

import collections
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from shardtensor import internals
from shardtensor.comm.channel import Channel
from shardtensor.construct import adopt, live_objects
from shardtensor.deferred.writes import host_values_in
from shardtensor.tensor import digest, quantised
from shardtensor.tensor.deferred_storage import (
    SMALLEST_BYTES,
    family_of,
    is_deferred,
    move_to_log,
    summary_of,
)
from shardtensor.tensor.storage import Storage


def find(model: nn.Module, channel: Channel) -> list[nn.Module]:
    """The modules that are copies of `model` on every rank, in one order. All ranks call this."""
    with internals.outside_user_modes():
        found, repeats = {}, collections.Counter[int]()
        for copy in sorted(_own_copies(model), key=_age):
            repeats[form := _form_of(copy)] += 1
            found[form, repeats[form]] = copy
    common = channel.combine(set(found), set.intersection, lambda: "find copies of a model")
    return [found[key] for key in sorted(common)]


def _own_copies(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that share nothing with `model`, and mostly have its weights."""
    own, is_copied = set(map(id, model.parameters())), _test_for_weights_of(model)
    pending, found = live_objects.outermost_modules(), []
    # Small layers of unrelated models are often equal, as norms are, whose weights are all ones.
    least = min(SMALLEST_BYTES, _bytes_of(model.parameters()) // 2)
    for module in pending:
        parameters = list(module.parameters())
        if own.isdisjoint(map(id, parameters)) and _can_be_sharded(module):
            copied = _bytes_of(filter(is_copied, parameters))
            if copied >= least and 2 * copied > _bytes_of(parameters):
                found.append(_without_wrappers(module))
                own.update(map(id, parameters))
                continue
        if parameters and module is not model:
            pending += module.children()
    return found


def _test_for_weights_of(model: nn.Module) -> Callable[[Any], bool]:
    """A test for whether a weight is a copy of one of `model`: by descent, writes or values."""
    unread: dict[Any, list[Any]] = collections.defaultdict(list)
    families = set()
    for parameter in filter(adopt.can_adopt, model.parameters()):
        unread[parameter.shape].append(parameter)
        families.add(family_of(parameter))
    families.discard(None)
    shapes, summaries, verdicts = set(unread), set[int](), {}

    def is_copied(parameter: Any) -> bool:
        if family_of(parameter) in families:
            return True
        if parameter.shape in shapes and id(parameter) not in verdicts:
            summaries.update(map(_hash_of_origin, unread.pop(parameter.shape, ())))
            verdicts[id(parameter)] = _hash_of_origin(parameter) in summaries
        return verdicts.get(id(parameter), False)

    return is_copied


def _hash_of_origin(parameter: Any) -> int:
    """Equal for weights that were loaded from equal values, however they have been moved since."""
    if is_deferred(parameter):
        move_to_log(store := parameter._store)
        if not store.is_materialized and (sources := host_values_in(store.contents)):
            return hash(tuple(source.digest for source in sources))
    return summary_of(parameter)


def _bytes_of(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.nbytes for parameter in parameters)


def _can_be_sharded(module: nn.Module) -> bool:
    """False for a module that is quantised, scripted, being trained or shares its memory."""
    parameters = list(module.parameters())
    is_usual = (adopt.can_adopt(p) and p.grad is None for p in parameters)
    if not all(is_usual) or any(map(quantised.is_quantised, parameters)):
        return False
    if any(isinstance(inner, torch.jit.ScriptModule) for inner in module.modules()):
        return False
    plain = adopt.by_memory(p for p in parameters if not is_deferred(p))
    return not any(len(group) > 1 or adopt.has_plain_alias(group) for group in plain)


def _without_wrappers(module: nn.Module) -> nn.Module:
    """The innermost module that has all the parameters. An EMA wrapper may have no forward."""
    holders = [child for child in module.children() if any(True for _ in child.parameters())]
    is_wrapper = len(holders) == 1 and not any(True for _ in module.parameters(recurse=False))
    return _without_wrappers(holders[0]) if is_wrapper else module


def _deferred_storages(module: nn.Module) -> list[Storage]:
    parameters: Any = module.parameters()
    return [parameter._store for parameter in parameters if is_deferred(parameter)]


def _age(module: nn.Module) -> int:
    return min((store.digest.serial for store in _deferred_storages(module)), default=0)


def _form_of(module: nn.Module) -> int:
    """A hash of a module's class and its parameters' layouts, to match copies across ranks."""
    facts = ((n, p.shape, p.stride(), p.dtype, p.device.type) for n, p in module.named_parameters())
    return digest.of_text(f"{type(module).__qualname__} {list(facts)}")
