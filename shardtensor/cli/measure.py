"""The time and memory that a piece of work takes in this process."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass
class Cost:
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    # How far memory rose above its level at the start. None where the system does not tell.
    peak_bytes: int | None = None


@contextlib.contextmanager
def measured(device: torch.device | None = None) -> Iterator[Cost]:
    """Yield a `Cost` that is filled in at the end. Memory is the process's, or the device's."""
    cost, on_device = Cost(), device is not None and device.type != "cpu"
    if on_device:
        torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device) if on_device else _reset_peak()
    start, cpu_start = time.perf_counter(), time.process_time()
    yield cost
    if on_device:
        torch.accelerator.synchronize(device)
    cost.seconds, cost.cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    if before is not None:
        peak = torch.accelerator.max_memory_allocated(device) if on_device else _status("VmHWM")
        cost.peak_bytes = peak - before


def _reset_peak() -> int | None:
    try:
        Path("/proc/self/clear_refs").write_text("5")
        return _status("VmRSS")
    except OSError:
        return None


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise OSError(f"the kernel does not report {field}")
    return int(found[1]) * 1024
