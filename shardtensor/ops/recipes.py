"""Elementwise results of storages that have no memory yet, computed when they are first read."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from shardtensor.dispatch import Args, Kwargs
from shardtensor.internals import Op
from shardtensor.layout import Window
from shardtensor.ops import lanes
from shardtensor.ops.operands import is_laid_out_as, replace
from shardtensor.storage import Storage, Write, replay
from shardtensor.tensor import ShardedTensor

# Operands are computed this many elements at a time, which bounds the temporaries.
_BLOCK = 1 << 20
# Longer chains are computed at once, well before Python's recursion limit.
_DEEPEST = 48

_latest: "weakref.WeakKeyDictionary[Storage, tuple[int, Recipe]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Recipe:
    """The pending writes of a storage at one moment."""

    writes: tuple[Write, ...]
    dtype: torch.dtype
    device: torch.device
    depth: int

    @staticmethod
    def of(store: Storage) -> "Recipe":
        version, recipe = _latest.get(store, (None, None))
        if recipe is None or version != store.version:
            depth = 1 + max((w.depth for w in store.pending if isinstance(w, Derived)), default=0)
            recipe = Recipe(tuple(store.pending), store.dtype, store.device, depth)
            _latest[store] = store.version, recipe
        return recipe

    def values(self, start: int, numel: int, known: dict["Recipe", Tensor]) -> Tensor:
        """A range of the values. With `known`, an operand that is used twice is computed once."""
        if self not in known:
            known[self] = block = torch.empty(numel, dtype=self.dtype, device=self.device)
            for write in self.writes:
                if isinstance(write, Derived):
                    write.fill_block(block, start, known)
                else:
                    write(block, start)
        return known[self]


class Derived:
    """A pending write of a whole storage from `op` and the recipes of its operands."""

    def __init__(
        self, op: Op, args: Args, kwargs: Kwargs, numel: int, target: ShardedTensor | None
    ) -> None:
        self.op, self.numel, self.in_place, self.depth = op, numel, target is not None, 0

        def freeze(tensor: Tensor) -> Recipe | Window | Tensor:
            if not isinstance(tensor, ShardedTensor):
                return tensor.clone()
            if tensor is target:
                return tensor._window
            recipe = Recipe.of(tensor._store)
            self.depth = max(self.depth, recipe.depth)
            return recipe

        self.args, self.kwargs = replace(Tensor, freeze, args, kwargs)

    def __call__(self, buffer: Tensor, start: int) -> None:
        for at in range(0, len(buffer), _BLOCK):
            self.fill_block(buffer[at : at + _BLOCK], start + at, {})

    def fill_block(self, block: Tensor, start: int, known: dict[Recipe, Tensor]) -> None:
        def values(operand: Recipe | Window) -> Tensor:
            return (
                operand.values(start, len(block), known) if isinstance(operand, Recipe) else block
            )

        args, kwargs = replace((Recipe, Window), values, self.args, self.kwargs)
        result = lanes.run(self.op, args, kwargs, start, start + len(block), self.numel)
        if not self.in_place:
            block.copy_(result)


class Joined:
    """A pending write of a whole storage from runs of recipes, taken in turn `rounds` times."""

    def __init__(self, parts: list[tuple[Recipe, int, int]], rounds: int) -> None:
        # Each part is a recipe, the element that it starts at, and the length of one run.
        self.parts, self.rounds = parts, rounds

    def __call__(self, buffer: Tensor, start: int) -> None:
        stop, width = start + len(buffer), max(sum(length for _, _, length in self.parts), 1)
        for turn in range(start // width, min(-(-stop // width), self.rounds)):
            at = turn * width
            for recipe, offset, length in self.parts:
                first, last = max(at, start), min(at + length, stop)
                if first < last:
                    run = buffer[first - start : last - start]
                    replay(recipe.writes, run, offset + turn * length + first - at)
                at += length


def can_defer(operands: list[Tensor], window: Window) -> bool:
    """Whether `operands` are scalars, or all of storages that wait, laid out as `window`."""
    return bool(window.shape) and all(
        t._store.is_deferred
        and t._store.whole is None
        and t._window.covers(t._store.numel, t._store.dtype)
        and is_laid_out_as(t, window)
        and Recipe.of(t._store).depth < _DEEPEST
        if isinstance(t, ShardedTensor)
        else not t.dim()
        for t in operands
    )
