"""A model's state under the names that it has in a checkpoint."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from shardtensor.construct.names import plain_name
from shardtensor.construct.placements import reshard_fsdp
from shardtensor.errors import CheckpointError
from shardtensor.tensor import quantised


class Item(NamedTuple):
    """An entry of the state dict of one stage."""

    stage: nn.Module
    key: str
    name: str
    value: Any
    # Whether it is an inner tensor of a quantised weight, which bypasses `load_state_dict`.
    is_part: bool = False

    @property
    def is_extra_state(self) -> bool:
        return self.name.rpartition(".")[2] == "_extra_state"


def items_of(stages: list[nn.Module], state_dict: Mapping[str, Any] | None = None) -> list[Item]:
    items = [
        item
        for stage in stages
        for item in _items(stage, stage.state_dict() if state_dict is None else state_dict)
    ]
    firsts: dict[str, Item] = {}
    for item in items:
        first = firsts.setdefault(item.name, item)
        if first is not item and not _is_one_tensor(first, item):
            raise CheckpointError(
                f"two stages on one rank have a {item.name}. Keep the names that the layers have "
                "in the whole model, as a ModuleDict does, or pass the stages in a ModuleList."
            )
        if isinstance(item.value, Tensor) and item.value.is_meta:
            raise CheckpointError(
                f"{item.name} is on the meta device, and has no memory. Build the model under "
                "init(lazy=True) instead, or call to_empty() before loading."
            )
    return items


def _items(stage: nn.Module, state: Mapping[str, Any]) -> Iterator[Item]:
    """The entries of `state`, with each quantised weight replaced by the plain tensors inside it.

    Those are loaded in place. See [Note: quantised weights] in tensor/quantised.py.
    """
    weights = (pair for pair in stage.named_parameters(remove_duplicate=False) if pair[0] in state)
    parts: dict[str, Tensor] = {}
    replaced, scales = set(), set()
    for key in (key for key, weight in weights if quantised.is_quantised(weight)):
        path, _, name = key.rpartition(".")
        slots = quantised.slots_of(stage.get_submodule(path), name)
        # Some libraries move a weight's inner tensors between it and its module. Such a weight
        # keeps the entries that its library has put in the state dict.
        if all(slot.path[:1] in ((), (name,)) for slot in slots):
            replaced.add(key)
            own = {f"{path}.{slot}".lstrip("."): slot.tensor for slot in slots}
            parts |= {key: tensor.data for key, tensor in own.items() if tensor is not None}
        else:
            stores = [getattr(slot.tensor, "_store", None) for slot in slots]
            scales |= set(stores) - {stores[0], None}
    for key, value in state.items():
        if replaced.isdisjoint(key.rsplit(".", steps)[0] for steps in range(3)):
            is_part = getattr(value, "_store", None) in scales
            yield Item(stage, key, plain_name(stage, key), value, is_part)
    for key, value in parts.items():
        yield Item(stage, key, plain_name(stage, key), value, is_part=True)


def parameter_names(stages: list[nn.Module]) -> dict[int, str]:
    """Each parameter's name in a checkpoint, by the parameter's `id`."""
    reshard_fsdp(stages)
    named = ((stage, *pair) for stage in reversed(stages) for pair in stage.named_parameters())
    return {id(parameter): plain_name(stage, name) for stage, name, parameter in named}


def _is_one_tensor(first: Item, second: Item) -> bool:
    tensors = (item.stage.state_dict(keep_vars=True)[item.key] for item in (first, second))
    return next(tensors) is next(tensors)
