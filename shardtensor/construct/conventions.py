"""Adapting transformers' `generate` and torch's `TransformerEncoder` to sharded weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from shardtensor.construct import padding
from shardtensor.tensor import engine
from shardtensor.tensor.base import sharded_of
from shardtensor.tensor.sharded_tensor import ShardedTensor


class Generate:
    """Wraps a model's `generate`, so that a rank that finishes early serves its shards to the rest.

    See [Note: generating] in training/schedule/generation.py.
    """

    def __init__(self, module: nn.Module, own: Callable[..., Any] | None) -> None:
        """`own` is any `generate` that was set on the instance, overriding its class's."""
        self._module, self._own = module, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        kind: Any = type(self._module)
        return self._own or kind.generate.__get__(self._module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (parameter := _first_sharded(self._module)) is None:
            return self.__wrapped__(*args, **kwargs)
        with engine.current.generating(parameter._store):
            return self.__wrapped__(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Generate":
        return Generate(*copy.deepcopy((self._module, self._own), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as the unwrapped method, since an unpickled model has plain parameters."""
        return functools.partial, (self.__wrapped__,)


class NeedsAllRanks:
    """Only for unpickling: models of releases up to 0.3 hold one as transformers' FSDP flag."""

    def __bool__(self) -> bool:
        return False


def adapt(model: nn.Module) -> None:
    """Let ranks `generate` outputs of different lengths, and make encoders pad with zeros."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            padding.install_hook()
        can_generate = hasattr(type(module), "can_generate") and hasattr(type(module), "generate")
        own = vars(module).get("generate")
        if can_generate and not isinstance(own, Generate) and _first_sharded(module) is not None:
            vars(module)["generate"] = Generate(module, own)


def _first_sharded(module: nn.Module) -> ShardedTensor | None:
    parameters: Any = map(sharded_of, module.parameters())
    return next((p for p in parameters if isinstance(p, ShardedTensor) and p.shape), None)
