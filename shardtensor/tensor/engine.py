"""What `tensor/` asks of `training/`. No other call goes up to that layer."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from shardtensor.internals import Args, Kwargs
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Storage

Function = Callable[..., Any]


class Engine(Protocol):
    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run a torch function on the whole, plain values of its sharded arguments."""

    def gather(self, store: Storage, op: object) -> Tensor:
        """All of a storage, flat, for an operator that only reads it while a model computes."""

    def write(self, targets: list[Sharded], run: Function, args: Args, kwargs: Kwargs) -> Any:
        """Have `run(args, kwargs)` write to `targets` while a model may be using their values."""

    def assign(self, target: Sharded, source: Tensor) -> None:
        """The same for `target.data = source`."""

    def differentiate(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run `autograd.grad` or `autograd.backward`, whose inputs may be sharded."""

    def link(self, tensor: Sharded, values: Tensor) -> Tensor:
        """The plain `values` of `tensor`, through which gradients flow to it."""

    def watch(self, tensor: Sharded) -> None:
        """Average this tensor's gradients from now on, if it is a leaf that requires them."""

    def follow(self, optimizer: Optimizer) -> None:
        """Keep the state of this optimizer sharded, from now on."""

    def generating(self, store: Storage) -> AbstractContextManager[None]:
        """Around `generate`, of a model with this storage. See [Note: generating]."""

    def is_cast(self, tensor: Sharded) -> bool:
        """Whether the model computes with this in another dtype, or on another device."""


# Importing `training/` sets this.
current: Engine
