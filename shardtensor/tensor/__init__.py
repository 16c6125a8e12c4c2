"""`ShardedTensor`, its storage, and what operators and autograd do with it."""

from shardtensor.tensor.sharded_tensor import ShardedTensor

from shardtensor.tensor import rules as rules  # isort: skip

__all__ = ["ShardedTensor"]
