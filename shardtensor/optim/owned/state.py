"""A parameter's optimizer state, as ShardedTensors that lie entirely on one rank, its owner.

See [Note: owners] in __init__.py.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.comm import trace
from shardtensor.comm.sharding import Sharding
from shardtensor.layout import Window
from shardtensor.optim.owned.instance import State
from shardtensor.tensor import digest
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.storage import Storage

_STATE = digest.of_text("optimizer state")


class Packed(NamedTuple):
    """State of any structure, as its tensors and a pickle that refers to them by position."""

    outline: bytes
    tensors: list[Any]

    def unpack(self) -> State:
        return _Unpickler(self).load()


def pack(state: State) -> Packed:
    pickler = _Pickler(file := io.BytesIO())
    pickler.dump(state)
    return Packed(file.getvalue(), [tensor for _, tensor in pickler.found.values()])


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, tuple[int, Tensor]] = {}

    def persistent_id(self, value: Any) -> int | None:
        # Other tensors, such as sparse ones, reduce to plain tensors, which then arrive here.
        if isinstance(value, Sharded) or (type(value) is Tensor and value.layout == torch.strided):
            return self.found.setdefault(id(value), (len(self.found), value))[0]
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, packed: Packed) -> None:
        super().__init__(io.BytesIO(packed.outline))
        self._tensors = packed.tensors

    def persistent_load(self, position: int) -> Any:
        return self._tensors[position]


class Form(NamedTuple):
    """What other ranks need to know of a new tensor on the owner."""

    window: Window
    numel: int
    device_type: str

    @staticmethod
    def of(plain: Tensor) -> "Form":
        numel = plain.untyped_storage().nbytes() // plain.itemsize
        return Form(Window.of(plain), numel, plain.device.type)


class Owner:
    """The rank that steps one parameter. It is at `index` in `row`, the flattened mesh."""

    def __init__(self, parameter: Sharded, row: Sharding, index: int) -> None:
        self.parameter, self.row, self.index = parameter, row, index
        self.rank, self.is_here = row.members[index], index == row.index
        self._made = 0

    def make(self, form: Form, plain: Tensor | None = None) -> Sharded:
        """A ShardedTensor that lies entirely on the owner, and there uses the memory of `plain`."""
        source, self._made = self.parameter._store, self._made + 1
        device = source.device
        if device.type != form.device_type:
            device = torch.empty(0, device=form.device_type).device
        cuts = layout.single_owner_cuts(form.numel, self.row.shards, self.index)
        identity = hash((source.digest.identity, _STATE, self._made))
        local = None if plain is None else plain.detach().as_strided((form.numel,), (1,), 0)
        store = Storage(self.row, cuts, form.window.dtype, device, identity, local)
        store.label = source.label
        return sharded(store, form.window)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Sharded:
        window = Window.row_major(shape, dtype)
        return self.make(Form(window, window.numel, self.parameter.device.type))

    def take(self, tensor: Tensor) -> Sharded:
        """Move a plain or sharded tensor to the owner, unless it is there. All ranks call this."""
        if isinstance(tensor, Sharded):
            store = tensor._store
            cuts = layout.single_owner_cuts(store.numel, self.row.shards, self.index)
            if store.sharding.matches(self.row) and store.cuts == cuts and store.whole is None:
                return tensor
        window = layout.compact(Window.of(tensor), tensor.dtype)
        with trace.on_gather("allow"):
            return self.make(Form(window, window.numel, tensor.device.type)).copy_(tensor)  # type: ignore[return-value]
