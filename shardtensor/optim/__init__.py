"""Clipping gradients, and stepping whole tensors on their owners."""
