"""Hugging Face models: loading, saving and training. Importing this imports transformers."""

from typing import TYPE_CHECKING, Any

from shardtensor.interop.hf.loading import from_pretrained
from shardtensor.interop.hf.saving import save_pretrained

if TYPE_CHECKING:
    from shardtensor.interop.hf.trainer import Trainer

__all__ = ["Trainer", "from_pretrained", "save_pretrained"]


def __getattr__(name: str) -> Any:
    if name == "Trainer":  # takes seconds to import
        from shardtensor.interop.hf.trainer import Trainer

        return Trainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
