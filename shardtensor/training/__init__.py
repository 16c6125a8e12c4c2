"""Training: gathering weights for forward and backward, and averaging their gradients.

Start with `wrap.py`, `hooks.py` and `unit.py`. `docs/internals.md` follows a parameter through
them.
"""

from shardtensor.tensor import engine as _interface
from shardtensor.training.engine import Engine

_interface.current = Engine()
