"""`torch.sim`, which has what torch and our tests use of `torch.cuda`."""

import contextlib
import threading
import types

import torch
import torch.distributed as dist

DEVICES = 8


def device_module(native):
    module, generators = types.ModuleType("torch.sim"), tuple(map(native.generator, range(DEVICES)))
    properties = types.SimpleNamespace(
        name="Simulated", multi_processor_count=4, max_threads_per_multi_processor=2048
    )
    is_used = False

    def init():
        nonlocal is_used
        is_used = True

    def index_of(device=None):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return native.current_device() if index is None else index

    def set_device(device):
        init()
        native.set_device(index_of(device))

    def current_device():
        init()
        return native.current_device()

    @contextlib.contextmanager
    def on_device(device):
        before = native.current_device()
        native.set_device(index_of(device))
        try:
            yield
        finally:
            native.set_device(before)

    def queue_collective():
        """As NCCL's: the stream waits for the other ranks, and the host goes on."""
        number, work = native.stall(), dist.all_reduce(torch.zeros(1), async_op=True)
        thread = threading.Thread(target=lambda: (work.wait(), native.unstall(number)), daemon=True)
        thread.start()
        return thread

    class Stream(torch.Stream):
        def __new__(cls, device=None, priority=0):
            return super().__new__(cls, torch.device("sim", index_of(device)), priority=priority)

    class Event(torch.Event):
        def __new__(cls, **options):
            return super().__new__(cls, "sim", **options)

    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: DEVICES,
        init=init,
        _lazy_init=init,
        is_initialized=lambda: is_used,
        _initialized=True,  # or else a checkpoint would draw other numbers when it computes again
        _is_in_bad_fork=lambda: False,
        current_device=current_device,
        set_device=set_device,
        device=on_device,
        synchronize=lambda device=None: native.synchronize(),
        empty_cache=lambda: None,
        default_generators=generators,
        manual_seed=lambda seed: generators[index_of()].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=None: generators[index_of(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[index_of(device)].set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        is_bf16_supported=lambda *_, **__: True,
        Stream=Stream,
        Event=Event,
        current_stream=lambda device=None: torch.accelerator.current_stream(index_of(device)),
        stream=lambda stream: stream or contextlib.nullcontext(),
        memory_allocated=lambda device=None: native.allocated(index_of(device)),
        max_memory_allocated=lambda device=None: native.peak(index_of(device)),
        reset_peak_memory_stats=lambda device=None: native.reset_peak(index_of(device)),
        set_sync_debug_mode=lambda mode: native.forbid_waits(mode == "error"),
        host_waits=native.waits,
        set_busy=native.set_busy,
        get_device_properties=lambda device=None: properties,
        is_current_stream_capturing=lambda: False,
        take_races=native.take_races,
        contexts_on_first_device=native.contexts_on_first_device,
        queue_collective=queue_collective,
    )
    return module
