"""An accelerator for machines that have none: the CPU's kernels, with a GPU's rules.

`install()` gives torch a device type "sim" with eight devices, and a backend "simcl" for its
collectives. That lasts for the process, so only ranks call it.

| Rule | What breaks if code ignores it |
|---|---|
| Tensors of two devices, or of a device and the host, do not mix | torch's own error |
| The current device belongs to a thread, and backward has its own | The wrong device |
| Each device has its own generator | Other values |
| New and freed memory is NaN | NaN |
| A non-blocking copy to pinned memory arrives at the next synchronisation | NaN |
| A collective's result arrives at `wait()`; its input must not change until then | NaN, an error |
| Collectives take NCCL's dtypes, dense tensors and one device; sends have no tags | An error |
| Shutting a group down waits for all of its ranks, and aborting it does not | A stall |
| Streams are ordered only by events; memory is reused on the stream that allocated it | A race |
| Ranks launch the collectives of different communicators in one order | A race |
| After `queue_collective()`, the stream waits for the other ranks and the host goes on | A stall |
| Setting device 0 from another one makes a context there | `contexts_on_first_device()` counts it |
| `_cudnn_rnn_flatten_weight` moves an RNN's weights into one buffer | They are elsewhere |

Kernels run at once, so a race gives no wrong value. It is recorded, and fails the test.

`torch.sim.max_memory_allocated()` is exact. `torch.sim.host_waits()` counts the times that the host
would have waited, and `set_sync_debug_mode("error")` forbids them. After `set_busy(True)`, no event
has happened until the host waits for it.

It does not show speed, Philox, NCCL's start-up and watchdog, CUDA graphs, or cuDNN and Triton. It
has no sparse tensors and no fused LSTM cell, and autocast covers only the commonest operators.
Transformers and accelerate know a fixed list of devices, so they place nothing on it by themselves.
Its kernels may round an element by its position, as the CPU's do and a GPU's do not.
"""

import functools
import os

import torch

from simulated_device import collectives, extension, kernels, runtime


@functools.cache
def install():
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers has none for this device
    torch.utils.rename_privateuse1_backend("sim")
    native = extension.load()
    torch._register_device_module("sim", runtime.device_module(native))
    torch.utils.generate_methods_for_privateuse1_backend()
    collectives.register(native)
    return kernels.register(native)  # which last as long as the cache holds this


def require_no_races():
    """Raise for the races between streams that this process has recorded since the last call."""
    races = torch.sim.take_races() if install.cache_info().currsize else []
    assert not races, f"{len(races)} race(s) between streams:\n  " + "\n  ".join(races[:12])
