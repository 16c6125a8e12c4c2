"""Dividing a model into units, whose parameters are gathered together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch import nn

from shardtensor.errors import UsageError
from shardtensor.tensor import quantised
from shardtensor.tensor.quantised import Slot
from shardtensor.tensor.sharded_tensor import ShardedTensor

Selector = nn.Module | type[nn.Module] | str
Choice = Selector | Iterable[Selector] | Callable[[nn.Module], bool] | None


def choose(root: nn.Module, choice: Choice) -> list[nn.Module]:
    """The submodules of `root` that the user's choice of units stands for."""
    if choice is None:
        return list(dict.fromkeys(_repeated_blocks(root)))
    if isinstance(choice, nn.Module | type | str):
        choice = [choice]
    if callable(choice):
        chosen = [module for module in root.modules() if choice(module)]
    elif isinstance(choice, Iterable):
        index: dict[Any, list[nn.Module]] = defaultdict(list)
        for name, module in root.named_modules(remove_duplicate=False):
            for selector in (name, id(module), *type(module).__mro__):
                index[selector].append(module)
        chosen = [module for selector in choice for module in _select(root, index, selector)]
    else:
        raise UsageError(f"units is {choice!r}. Give a list of submodules, names or classes.")
    callable_parts = (part for module in chosen if module is not root for part in _callable(module))
    return list(dict.fromkeys(callable_parts))


def assign(
    root: nn.Module, chosen: list[nn.Module], ignored: Container[int] = ()
) -> list[tuple[nn.Module, str, list[Slot]]]:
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
            own = quantised.slots_of(module, name) if id(parameter) not in ignored else []
            # The parts of a quantised weight stay together.
            tensors = (t for slot in own if isinstance(t := slot.tensor, ShardedTensor))
            if (first := next(tensors, None)) is not None:
                store = first._store
                enclosing[store] = [unit for unit in enclosing.get(store, outer) if unit in outer]
                slots[store] |= dict.fromkeys(own)
        for name, child in module.named_children():
            visit(child, f"{path}.{name}".lstrip("."), outer)

    visit(root, "", [root])
    owned: dict[nn.Module, list[Slot]] = defaultdict(list)
    for store, around in enclosing.items():
        owned[around[-1]] += slots[store]
    return [(module, name, owned[module]) for module, name in names.items()]


def _select(root: nn.Module, index: dict[Any, list[nn.Module]], selector: Any) -> list[nn.Module]:
    found = index.get(selector if isinstance(selector, str | type) else id(selector))
    if not found and isinstance(selector, type):  # such as a protocol
        found = [module for module in root.modules() if isinstance(module, selector)]
    if not found:
        shown = (
            f"a {type(selector).__name__}" if isinstance(selector, nn.Module) else repr(selector)
        )
        raise UsageError(
            f"units names {shown}, which matches no submodule of this {type(root).__name__}. Give "
            "submodules, their names as in named_modules(), or their classes."
        )
    return found


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _callable(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a module or, if it has no forward (as a `ModuleList`), its children."""
    if has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from _callable(child)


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
        elif "expert" not in name:  # ranks route to different experts, so they are no units
            yield from _repeated_blocks(child)
