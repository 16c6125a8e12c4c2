"""What the modules of transformers and torch need in order to treat sharded weights rightly."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from shardtensor.construct import padding
from shardtensor.tensor import engine
from shardtensor.tensor.base import behind
from shardtensor.tensor.sharded_tensor import ShardedTensor


class Generate:
    """One model's `generate`, after which a rank serves the others. See [Note: generating]."""

    def __init__(self, module: nn.Module, own: Callable[..., Any] | None) -> None:
        """`own` is what the instance had in the place of its class's method."""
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
        """A pickled model has plain parameters."""
        return functools.partial, (self.__wrapped__,)


class NeedsAllRanks:
    """Models that releases up to 0.3 have pickled hold one, as transformers' flag for FSDP."""

    def __bool__(self) -> bool:
        return False


def announce(model: nn.Module) -> None:
    """Let ranks `generate` for their own lengths, and make encoders pad with zeros."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            padding.install_hook()
        can_generate = hasattr(type(module), "can_generate") and hasattr(type(module), "generate")
        own = vars(module).get("generate")
        if can_generate and not isinstance(own, Generate) and _first_sharded(module) is not None:
            vars(module)["generate"] = Generate(module, own)


def _first_sharded(module: nn.Module) -> ShardedTensor | None:
    parameters: Any = map(behind, module.parameters())
    return next((p for p in parameters if isinstance(p, ShardedTensor) and p.shape), None)
