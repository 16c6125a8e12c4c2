"""Dividing a model into units, whose parameters are gathered together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.utils.hooks import RemovableHandle

from shardtensor.errors import UsageError
from shardtensor.tensor import ShardedTensor
from shardtensor.training.gather import Bundle, Schedule
from shardtensor.training.precision import Precision

# The attribute that holds a wrapped module's unit.
UNIT = "_shardtensor_unit"

Selector = nn.Module | type[nn.Module] | str
Choice = Selector | Iterable[Selector] | Callable[[nn.Module], bool] | None


class Slot(NamedTuple):
    """A parameter's place. What it holds is looked up at each call, since it may be replaced."""

    owner: nn.Module
    name: str


@dataclass(eq=False)
class Unit:
    name: str
    slots: list[Slot]
    schedule: Schedule
    precision: Precision
    keeps_weights: bool
    is_root: bool
    handles: list[RemovableHandle] = field(default_factory=list)

    def members(self) -> list[tuple[Slot, ShardedTensor]]:
        """The parameters on the first one's ranks and device. Any others gather when used."""
        found: list[tuple[Slot, ShardedTensor]] = []
        for slot in self.slots:
            parameter = slot.owner._parameters.get(slot.name)
            if isinstance(parameter, ShardedTensor) and parameter._store.sharding.index is not None:
                store = parameter._store
                first = found[0][1]._store if found else store
                is_alike = (store.sharding.ranks, store.device) == (
                    first.sharding.ranks,
                    first.device,
                )
                if is_alike and parameter._window.dtype == store.dtype:
                    store.compute_dtype = self.precision.compute_dtype(slot.owner, store.dtype)
                    found.append((slot, parameter))
        return found

    def bundle(self) -> Bundle:
        return Bundle([parameter._store for _, parameter in self.members()], self.is_root)


def choose(root: nn.Module, choice: Choice) -> list[nn.Module]:
    """The submodules of `root` that the user's choice of units stands for."""
    if choice is None:
        return list(dict.fromkeys(_repeated_blocks(root)))
    if isinstance(choice, nn.Module | type | str):
        choice = [choice]
    if callable(choice):
        chosen = [module for module in root.modules() if choice(module)]
    elif isinstance(choice, Iterable):
        chosen = [module for selector in choice for module in _select(root, selector)]
    else:
        raise UsageError(f"units is {choice!r}. Give a list of submodules, names or classes.")
    callable_parts = (part for module in chosen if module is not root for part in _callable(module))
    return list(dict.fromkeys(callable_parts))


def assign(root: nn.Module, chosen: list[nn.Module]) -> list[tuple[nn.Module, str, list[Slot]]]:
    """Give each parameter to the innermost unit that contains all of its uses."""
    names = {root: type(root).__name__}
    enclosing: dict[Any, list[nn.Module]] = {}
    slots: dict[Any, dict[Slot, None]] = defaultdict(dict)
    is_unit = set(chosen)

    def visit(module: nn.Module, path: str, outer: list[nn.Module]) -> None:
        if module in is_unit:
            names.setdefault(module, path)
            outer = [*outer, module]
        for name, parameter in module._parameters.items():
            if isinstance(parameter, ShardedTensor):
                store = parameter._store
                enclosing[store] = [unit for unit in enclosing.get(store, outer) if unit in outer]
                slots[store][Slot(module, name)] = None
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."), outer)

    visit(root, "", [root])
    owned: dict[nn.Module, list[Slot]] = defaultdict(list)
    for store, around in enclosing.items():
        owned[around[-1]] += slots[store]
    return [(module, name, owned[module]) for module, name in names.items()]


def _select(root: nn.Module, selector: Any) -> list[nn.Module]:
    if isinstance(selector, type):
        found = [module for module in root.modules() if isinstance(module, selector)]
    else:
        named = root.named_modules(remove_duplicate=False)
        found = [module for name, module in named if module is selector or name == selector]
    if not found:
        shown = (
            f"a {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
        )
        raise UsageError(
            f"units names {shown}, which matches no submodule of this {type(root).__name__}. Give "
            "submodules, their names as in named_modules(), or their classes."
        )
    return found


def _callable(module: nn.Module) -> Iterator[nn.Module]:
    """A module or, since nobody calls a list, its entries."""
    if type(module).forward is nn.Module.forward and "forward" not in vars(module):
        for child in module.children():
            yield from _callable(child)
    else:
        yield module


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The entries of the outermost containers that hold one class more than once."""
    children = [
        (name, c) for name, c in module.named_children() if next(c.parameters(), None) is not None
    ]
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    counts = Counter(type(child) for _, child in children)
    for name, child in children:
        if is_container and counts[type(child)] > 1:
            yield from _callable(child)
        elif "expert" not in name:  # each rank routes to its own
            yield from _repeated_blocks(child)
