"""Lightning's `Trainer` on sharded models. Importing this imports lightning."""

from shardtensor.interop.lightning.strategy import ShardTensorStrategy

__all__ = ["ShardTensorStrategy"]
