"""What a tensor will hold, and evaluating any part of it. Nothing here knows of ranks.

[Note: deferred contents]
A rank can afford only its share of a weight, and more than half of the values that a typical model
draws are overwritten before anyone reads them. So a new tensor has no memory, only a log of the
writes to it, each described in terms of the whole tensor; a write of everything empties the log.
Any part can be computed from that log later, on any rank, in any layout.
"""

from shardtensor.deferred.evaluate import apply, fill_range, fill_window, whole
from shardtensor.deferred.writes import (
    TARGET,
    Contents,
    Copy,
    Draw,
    Elementwise,
    FileRead,
    Fill,
    Part,
    Scatter,
    View,
    Write,
)

__all__ = [
    "TARGET",
    "Contents",
    "Copy",
    "Draw",
    "Elementwise",
    "FileRead",
    "Fill",
    "Part",
    "Scatter",
    "View",
    "Write",
    "apply",
    "fill_range",
    "fill_window",
    "whole",
]
