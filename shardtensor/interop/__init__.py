"""Checkpoints, FSDP2, Hugging Face and Lightning.

The parts of torch that these need take seconds to import, so each is imported at its first use.
"""

from shardtensor.interop.checkpoint import async_save, load, save
from shardtensor.interop.fsdp2 import to_fsdp2

__all__ = ["async_save", "load", "save", "to_fsdp2"]
