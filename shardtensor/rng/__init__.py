"""Computing any slice of a random tensor without drawing the rest. Nothing here knows of ranks."""

from shardtensor.rng.draw import Draw, caching_whole_draws, default_generator

__all__ = ["Draw", "caching_whole_draws", "default_generator"]
