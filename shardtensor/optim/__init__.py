"""Gradient clipping, fast steps for torch's optimizers, and `WholeTensorOptimizer`."""

from shardtensor.optim import local_step as local_step
