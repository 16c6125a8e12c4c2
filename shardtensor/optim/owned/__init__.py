"""`WholeTensorOptimizer`, which computes each tensor's update on one rank.

[Note: owners]
Each sharded parameter has an owner: one of the ranks of its mesh. In a step, its weights and
gradient are gathered on the owner, an instance of the user's optimizer class steps on them as plain
tensors, and the new weights are scattered back. The owner holds no weights between steps, so they
cannot go stale.

There is one instance for each tensor. Many classes count steps in their groups or on themselves, so
an instance must step exactly once per step, however the tensors are split into batches.

`optimizer.state` has the same structure on all ranks. Its tensors are ShardedTensors whose only
non-empty shard is the owner's, so they are read, edited and saved like any others. The instance
works on their memory during a step. The owner then tells the other ranks what else has changed,
such as new state tensors or group settings.
"""
