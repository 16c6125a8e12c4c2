"""`torch.sim`, which has what torch and our tests use of `torch.cuda`."""

import contextlib
import types

import torch

DEVICES = 8


def device_module(native):
    module, generators = types.ModuleType("torch.sim"), tuple(map(native.generator, range(DEVICES)))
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
    )
    return module
