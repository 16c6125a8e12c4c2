"""The interface through which `tensor/` calls the training engine in `training/`."""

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
        """Return a whole storage, flat, for an operator in forward or backward that only reads."""

    def write(self, targets: list[Sharded], run: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call `run(args, kwargs)` to write to `targets`, which may be gathered at the moment."""

    def assign(self, target: Sharded, source: Tensor) -> None:
        """Run `target.data = source`, where `target` may be gathered at the moment."""

    def differentiate(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """Run `autograd.grad` or `autograd.backward`, whose inputs may be sharded."""

    def link(self, tensor: Sharded, values: Tensor) -> Tensor:
        """Return the plain `values` of `tensor`, connected to it in the autograd graph."""

    def watch(self, tensor: Sharded) -> None:
        """Average this tensor's gradients from now on, if it is a leaf that requires them."""

    def follow(self, optimizer: Optimizer) -> None:
        """Keep the state of this optimizer sharded, from now on."""

    def generating(self, store: Storage) -> AbstractContextManager[None]:
        """Wrap `generate` of the model that has this storage. See [Note: generating]."""

    def is_cast(self, tensor: Sharded) -> bool:
        """Whether the model computes with `tensor` in another dtype, or on another device."""


# Importing `training/` sets this.
current: Engine
