"""Checkpoints in the format of `torch.distributed.checkpoint`."""

from shardtensor.interop.checkpoint.state import load, read, save, write

__all__ = ["load", "read", "save", "write"]
