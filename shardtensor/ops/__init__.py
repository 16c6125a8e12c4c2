"""The rules, one to a file. Importing this package fills the table in `dispatch.py`."""

# Among rules that are chosen by a predicate, the one that is registered first wins.
from shardtensor.ops import fallback, view  # isort: skip
from shardtensor.ops import (
    assign,
    calls,
    display,
    foreach,
    gradients,
    index,
    join,
    like,
    parts,
    pointwise,
    random,
    reduce,
)

__all__ = [
    "assign",
    "calls",
    "display",
    "fallback",
    "foreach",
    "gradients",
    "index",
    "join",
    "like",
    "parts",
    "pointwise",
    "random",
    "reduce",
    "view",
]
