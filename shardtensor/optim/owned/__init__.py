"""`WholeTensorOptimizer`, which computes each tensor's update on one rank.

[Note: owners]
Each sharded parameter has an owner among the ranks of its mesh. In a step its weights and gradient
travel there, an instance of the user's class steps on them as plain tensors, and the new weights
travel back. The owner keeps no weights between steps, so none can be stale.

There is one instance for each tensor. Many classes count steps in their groups or on themselves,
so an instance must step exactly once, however the tensors are split into batches.

`optimizer.state` has the same structure on all ranks. Its tensors are sharded ones whose cuts leave
everything on the owner, so they are read, edited and saved as any others are. The instance borrows
their memory for a step, and the owner then tells the other ranks what else has changed.
"""
