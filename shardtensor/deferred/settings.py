"""The state of the process that a write's result depends on, besides its arguments."""

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Settings(NamedTuple):
    # What integers and booleans are computed in, as in `mask * 0.02`.
    default_dtype: torch.dtype
    flushes_denormals: bool

    @staticmethod
    def now() -> "Settings":
        # Torch has no getter for the second. It is the processor's, so Python's floats obey it.
        return Settings(torch.get_default_dtype(), sys.float_info.min / 2 == 0)

    @contextlib.contextmanager
    def restored(self, *, with_dtype: bool) -> Iterator[None]:
        """Other threads see the default dtype too, so it changes only if that is asked for."""
        before = Settings.now()
        wanted = self if with_dtype else self._replace(default_dtype=before.default_dtype)
        wanted._replace_those(before)
        try:
            yield
        finally:
            before._replace_those(wanted)

    def _replace_those(self, others: "Settings") -> None:
        if self.default_dtype != others.default_dtype:
            torch.set_default_dtype(self.default_dtype)
        if self.flushes_denormals != others.flushes_denormals:
            torch.set_flush_denormal(self.flushes_denormals)
