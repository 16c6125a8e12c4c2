"""The state of the process that a write's result depends on, besides its arguments."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Settings(NamedTuple):
    # The dtype of a float result from integers or booleans, as in `mask * 0.02`.
    default_dtype: torch.dtype
    flushes_denormals: bool

    @staticmethod
    def now() -> "Settings":
        # `set_flush_denormal` has no getter, but it sets a CPU flag that Python's floats obey too.
        return Settings(torch.get_default_dtype(), sys.float_info.min / 2 == 0)

    @contextlib.contextmanager
    def restored(self, *, with_dtype: bool) -> Iterator[None]:
        """Apply these in the block. All threads share the default dtype, so that one is opt-in."""
        before = Settings.now()
        wanted = self if with_dtype else self._replace(default_dtype=before.default_dtype)
        wanted._switch_from(before)
        try:
            yield
        finally:
            before._switch_from(wanted)

    def _switch_from(self, current: "Settings") -> None:
        if self.default_dtype != current.default_dtype:
            torch.set_default_dtype(self.default_dtype)
        if self.flushes_denormals != current.flushes_denormals:
            torch.set_flush_denormal(self.flushes_denormals)
