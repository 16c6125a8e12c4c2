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

# For each thread, operands are computed this many elements at a time: enough to pay for a jump.
_BLOCK = 1 << 20
# An operator allocates its own result, and large ones that come and go fragment the heap.
_STEP = 1 << 16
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


class Block:
    """A range of the recipes that one write depends on. Each is computed once for the range."""

    def __init__(self) -> None:
        self._memory: dict[Recipe, Tensor] = {}
        self._known: dict[Recipe, Tensor] = {}

    def move_to(self, start: int, numel: int) -> None:
        """The memory is reused, so no range may be longer than the first."""
        self.start, self.numel = start, numel
        self._known.clear()

    def values(self, recipe: Recipe) -> Tensor:
        if recipe not in self._memory:
            self._memory[recipe] = torch.empty(self.numel, dtype=recipe.dtype, device=recipe.device)
        if recipe not in self._known:
            self._known[recipe] = values = self._memory[recipe][: self.numel]
            for write in recipe.writes:
                if isinstance(write, Derived):
                    write.fill(values, self)
                else:
                    write(values, self.start)
        return self._known[recipe]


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
        block, size = Block(), _BLOCK * torch.get_num_threads()
        for at in range(0, len(buffer), size):
            part = buffer[at : at + size]
            block.move_to(start + at, len(part))
            self.fill(part, block)

    def fill(self, target: Tensor, block: Block) -> None:
        size = _STEP * torch.get_num_threads() if target.is_cpu else len(target)
        for at in range(0, len(target), size):
            span = slice(at, min(at + size, len(target)))

            def values(operand: Recipe | Window, span: slice = span) -> Tensor:
                return (block.values(operand) if isinstance(operand, Recipe) else target)[span]

            args, kwargs = replace((Recipe, Window), values, self.args, self.kwargs)
            first, last = block.start + span.start, block.start + span.stop
            result = lanes.run(self.op, args, kwargs, first, last, self.numel)
            if not self.in_place:
                target[span] = result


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
