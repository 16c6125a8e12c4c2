"""Connecting gathered weights and their gradients to autograd's graph."""
