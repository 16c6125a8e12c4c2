"""Slices of torch's random streams. Nothing here knows of ranks."""

from shardtensor.rng.draw import Draw, default_generator, keeping_whole_draws

__all__ = ["Draw", "default_generator", "keeping_whole_draws"]
