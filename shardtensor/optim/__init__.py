"""Clipping gradients, and stepping whole tensors on their owners."""

from shardtensor.optim import local_step as local_step
