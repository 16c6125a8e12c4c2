"""What one `init()` block knows of the modules and parameters that are made inside it.

A new parameter is sharded ("cut") in place as soon as no other tensor shares its memory. Until then
it waits, and is tried again later. Each sharded storage gets an identity: a hash that is the same
on all ranks, by which they check that they mean the same tensor.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import internals
from shardtensor.comm.agreement import agree, first_difference
from shardtensor.comm.sharding import Sharding
from shardtensor.comm.trace import format_shape
from shardtensor.construct import adopt, live_objects, quantised, shard
from shardtensor.errors import MismatchError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import digest
from shardtensor.tensor.assign import cut, turn_sharded
from shardtensor.tensor.base import rebind
from shardtensor.tensor.operands import tensors_in
from shardtensor.tensor.plain import is_placeholder
from shardtensor.tensor.quantised import is_quantised
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Role, Storage

# Each registration tries again to shard this many of the latest parameters that had an alias.
_RETRIED = 16


class Place:
    """A module and its parent so far, from which its parameters' names are worked out."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.class_name = type(module).__name__
        self.parent: tuple[Place, str] | None = None
        # Whether its parameters were made in the block. They may get memory without a hook running.
        self.is_new = False

    def name_of(self, attribute: str) -> str:
        path, place, seen = [attribute], self, {self}
        while place.parent is not None and place.parent[0] not in seen:
            place, step = place.parent
            path.append(step)
            seen.add(place)
        return ".".join(reversed(path)) if len(path) > 1 else f"{self.class_name}.{attribute}"


class Session:
    def __init__(
        self, sharding: Sharding, device: torch.device | None, lazy: bool, outer: "Session | None"
    ) -> None:
        self.sharding, self.device, self.lazy = sharding, device, lazy
        # The device for a loader's weights. If None, each stays on the device that it was made on.
        self.destination: torch.device | None = None
        self.places: dict[int, Place] = outer.places if outer else {}
        self.stores: weakref.WeakSet[Storage] = outer.stores if outer else weakref.WeakSet()
        # Parameters that were made under `init(enabled=False)`.
        self.exempt: dict[int, weakref.ref[nn.Parameter]] = outer.exempt if outer else {}
        # The modules, numbered in the order of their first parameter, which is the same on all
        # ranks. The order of later registrations need not be: `from_pretrained` iterates over a
        # set.
        self._numbers: dict[Place, int] = {}
        # The parameters that are not sharded yet, by `id`, with their module, name and identity.
        self._waiting: dict[int, tuple[nn.Parameter, Place, str, int]] = {}
        self._log: dict[tuple[int, str], list[str]] = {}
        # The parameters that were unpickled in the block and are still plain, oldest first.
        self._unpickled: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._serial = 0 if sharding.index is None else sharding.channel().meetings

    def on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is None:
            return
        place = self._place(child)
        if place.parent is None or place.parent[0].module() is None:
            place.parent = self._place(parent), name
        if self._unpickled:
            self._register_unpickled(child)
        # Neither a deep copy of a meta module nor its `to_empty()` calls a hook, so note it here.
        first = next(child.parameters(), None) if not place.is_new else None
        if first is not None and not isinstance(first, ShardedTensor) and first.is_meta:
            for module in child.modules():
                self._mark_new(module)

    def on_parameter(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        place = self._mark_new(module)
        shape = "lazy" if nn.parameter.is_lazy(parameter) else format_shape(parameter.shape)
        key = self._numbers[place], name
        history = self._log.setdefault(key, [])
        history.append(f"{place.class_name}.{name} ({shape}, {parameter.dtype})")
        identity = hash((self._serial, key[0], len(history), digest.of_text(history[-1])))
        if is_quantised(parameter) and not (parameter.is_meta or self._is_exempt(parameter)):
            self._cut_parts(module, name, parameter, identity)
        if isinstance(parameter, ShardedTensor) and not is_placeholder(parameter):
            if parameter._store.role is Role.UNREAD:
                self._waiting[id(parameter)] = parameter, place, name, identity
                with internals.without_torch_functions():
                    self._cut([parameter])
            if parameter._store not in self.stores:
                parameter._store.digest.twin = identity
                self._label(parameter._store, place, name)
        elif adopt.can_adopt(parameter) and not self._is_exempt(parameter):
            self._waiting.setdefault(id(parameter), (parameter, place, name, identity))
        latest = itertools.islice(reversed(self._waiting.values()), _RETRIED)
        self._retry([entry[0] for entry in latest])

    def on_copy(self, clone: Tensor) -> Tensor:
        """Shard `clone`, of which `copy.deepcopy` is about to make a parameter without a hook.

        The original was not initialised in the block, so it may differ by rank. As in `shard()`,
        the first rank's values are used.
        """
        if not adopt.can_adopt(clone):
            return clone
        with internals.without_torch_functions():
            (part,) = shard.cut_first_ranks([("a copy of a parameter", clone)], self.sharding)
        part._store.role = Role.PARAMETER
        self.stores.add(part._store)
        return part

    def on_unpickled(self, parameter: Tensor) -> None:
        """Note a parameter for later: it may not be read yet, and may never join a module."""
        if adopt.can_adopt(parameter):
            self._unpickled[id(parameter)] = parameter

    def _register_unpickled(self, root: nn.Module) -> None:
        """Shard the unpickled parameters of `root`, for which no registration hook has run."""
        named = [(n, p) for n, p in root.named_parameters() if id(p) in self._unpickled]
        if not named:
            return
        with internals.without_torch_functions():
            shard.adopt_parameters(named, self.sharding, [])
        for module in root.modules():
            for name, child in module.named_children():
                place = self._place(child)
                place.parent = place.parent or (self._place(module), name)
            for name, parameter in module.named_parameters(recurse=False):
                if self._unpickled.pop(id(parameter), None) is not None:
                    self.on_parameter(module, name, parameter)

    def _find_unpickled_models(self) -> None:
        """Find the unpickled models that have no parent. Only the garbage collector lists them."""
        order = {key: position for position, key in enumerate(self._unpickled)}
        owners = []
        for module in live_objects.modules():
            if places := [order[id(p)] for p in module.parameters() if id(p) in order]:
                owners.append((min(places), -len(list(module.modules())), module))
        for *_, module in sorted(owners, key=lambda owner: owner[:2]):
            self._register_unpickled(module)

    def _cut_parts(self, module: nn.Module, name: str, weight: nn.Parameter, identity: int) -> None:
        """Shard the tensors inside a quantised weight; see [Note: quantised weights]."""
        module._parameters[name], place = weight, self._place(module)  # as torch does next
        tensors = []
        for slot in quantised.prepare(module, name):
            tensor, path = slot.tensor, str(slot)
            if not isinstance(tensor, ShardedTensor) or tensor._store.is_unplaced:
                self._waiting[id(tensor)] = (
                    tensor,
                    place,
                    path,
                    hash((identity, digest.of_text(path))),
                )
                tensors.append(tensor)
        with internals.without_torch_functions():
            for group in adopt.by_memory(tensors):
                for tied in adopt.split_ties(group) or ():
                    self._cut(tied)

    def before_call(self, args: Args, kwargs: Kwargs) -> None:
        """Shard any waiting parameter among a call's arguments, if its alias has gone.

        The alias may be a loop variable. If the loop is over a set, the parameter that it holds
        last differs by rank, so the ranks must catch up before the parameter is used.
        """
        if self._waiting:
            self._retry([t for t in tensors_in(args, kwargs) if id(t) in self._waiting])

    def _retry(self, parameters: list[Any]) -> None:
        with internals.without_torch_functions():
            for parameter in parameters:
                if not adopt.can_adopt(parameter):
                    self._waiting.pop(id(parameter), None)
                elif not adopt.has_plain_alias([parameter]):
                    self._cut([parameter])

    def finish(self) -> None:
        """Shard what is still plain, and check that the ranks have built the same."""
        with internals.without_torch_functions():
            if self._unpickled:
                self._find_unpickled_models()
            self._cut_the_rest()
        if self.sharding.index is not None:
            self._compare_with_other_ranks()

    def _cut_the_rest(self) -> None:
        for place, number in list(self._numbers.items()):
            module = place.module()
            own = () if module is None else module.named_parameters(recurse=False)
            for name, parameter in own:
                if adopt.can_adopt(parameter) and not self._is_exempt(parameter):
                    identity = hash((self._serial, -number, digest.of_text(name)))
                    self._waiting.setdefault(id(parameter), (parameter, place, name, identity))
        waiting = [entry[0] for entry in self._waiting.values() if adopt.can_adopt(entry[0])]
        for group in adopt.by_memory(waiting):
            ties = None if adopt.has_plain_alias(group) else adopt.split_ties(group)
            if ties is None:
                adopt.leave_whole(group, self.sharding, self._waiting[id(group[0])][-1])
            for tied in ties or ():
                self._cut(tied)
        self._waiting.clear()

    def name_parameters(self) -> None:
        """Name each parameter as `named_parameters()` of its outermost module does."""
        named: set[Storage] = set()
        for root in self.roots():
            for name, parameter in root.named_parameters():
                if isinstance(parameter, ShardedTensor) and parameter._store not in named:
                    parameter._store.label = name
                    named.add(parameter._store)
        self.stores |= named

    def roots(self) -> Iterator[nn.Module]:
        # Newest first: older modules that are still alive are mostly leftovers.
        for place in reversed(list(self.places.values())):
            module = place.module()
            if module is not None and (place.parent is None or place.parent[0].module() is None):
                yield module

    def _place(self, module: nn.Module) -> Place:
        place = self.places.get(id(module))
        if place is None or place.module() is not module:
            place = self.places[id(module)] = Place(module)
        return place

    def _mark_new(self, module: nn.Module) -> Place:
        place = self._place(module)
        place.is_new = True
        self._numbers.setdefault(place, len(self._numbers))
        return place

    def _is_exempt(self, parameter: nn.Parameter) -> bool:
        return id(parameter) in self.exempt and self.exempt[id(parameter)]() is parameter

    def _label(self, store: Storage, place: Place, name: str) -> None:
        store.label = functools.partial(place.name_of, name)
        self.stores.add(store)

    def _cut(self, tied: list[nn.Parameter]) -> None:
        """Shard waiting parameters that are all the same tensor, in place."""
        first, place, name, identity = self._waiting[id(tied[0])]
        source = first if isinstance(first, ShardedTensor) else first.data
        part = cut(source, self.sharding, self.destination or first.device, identity)
        part._store.role = Role.PARAMETER
        self._label(part._store, place, name)
        for parameter in tied:
            change = rebind if isinstance(parameter, ShardedTensor) else turn_sharded
            change(parameter, part._store, part._window)  # type: ignore[arg-type]
            del self._waiting[id(parameter)]

    def _compare_with_other_ranks(self) -> None:
        channel, action = self.sharding.channel(), "finish init()"
        log = [history[-1] for history in self._log.values()]
        if agree(channel, action, (), digest.of_text("\n".join(log))).is_unanimous:
            return
        at, sides = first_difference(channel, log, "no more parameters")
        raise MismatchError(
            f"The ranks have built different models. They first differ at parameter {at + 1}:\n"
            f"{sides}\nBuild the same model on every rank of the mesh. For "
            "pipeline stages, give each stage a mesh of its own. If a random choice decides what "
            "is built, give all ranks the same seeds, also for Python's and numpy's generators."
        )
