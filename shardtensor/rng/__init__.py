"""Computing any slice of a random tensor without drawing the rest. Nothing here knows of ranks."""

from shardtensor.rng.draw import Draw, default_generator, keeping_whole_draws

__all__ = ["Draw", "default_generator", "keeping_whole_draws"]
