"""A sharded model or tensor beside its dense twin."""

import contextlib
import cProfile
import ctypes
import gc
import io
import pstats
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.cli.measure import measured
from shardtensor.comm import channel

HALF = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
DDP_CLASSES = shardtensor.DistributedDataParallel, nn.parallel.DistributedDataParallel
both_ways = pytest.mark.parametrize("wrapped", [False, True])

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torch 2.16 has none"
)


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor


def assert_same_bits(got, want):
    got, want = whole(got), whole(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got_bytes, want_bytes = (
        t.resolve_conj()
        .resolve_neg()
        .flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        for t in (got, want)
    )
    assert torch.equal(got_bytes, want_bytes), f"{got} is not {want}"


def assert_close(got, want, **tolerances):
    torch.testing.assert_close(whole(got), whole(want), **tolerances)


def assert_same_state(model, dense, compare=assert_same_bits, **tolerances):
    got, want = model.state_dict(), dense.state_dict()
    assert list(got) == list(want)
    for name in want:
        compare(got[name], want[name], **tolerances)


def build_twins(build, **options):
    """Build sharded and dense from one seed. The generator must end in the same state."""
    device = options.get("device")
    torch.manual_seed(0)
    with torch.device(device) if device else contextlib.nullcontext():
        dense = build()
    states = generator_states()
    torch.manual_seed(0)
    with shardtensor.init(**options):
        model = build()
    assert all(map(torch.equal, generator_states(), states))
    return model, dense


def generator_states():
    module = torch.get_device_module() if torch.accelerator.is_available() else torch
    return torch.get_rng_state(), module.get_rng_state()


def tensor_twins(*shape, dtype=torch.float32):
    dense = torch.testing.make_tensor(shape, dtype=dtype, device=torch.get_default_device())
    return shardtensor.shard(dense), dense


@contextlib.contextmanager
def no_gather():
    with shardtensor.trace() as record:
        yield
    assert [event for event in record.events if event.kind == "gather"] == []


def reloaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


def assert_cut(model):
    """Every parameter is sharded, and its parts add up to one copy."""
    for name, parameter in model.named_parameters():
        assert isinstance(parameter, ShardedTensor), name
        if parameter.dim():
            held = torch.tensor(parameter.to_local().numel())
            dist.all_reduce(held)
            assert held == parameter.numel(), name


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 3))


def linears(count, width=5, kind=nn.Linear, **options):
    return nn.Sequential(*(kind(width, width, **options) for _ in range(count)))


def tanh_blocks(count=3, width=5):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


def twins(wrapped, build=mlp, **options):
    """`build_twins` for a test that runs `both_ways`. The options are those of `init()`."""
    model, dense = build_twins(build, **options)
    return shardtensor.wrap(model) if wrapped else model, dense


def wrapped_twins(build=mlp, **options):
    """`build_twins`, and then `wrap()` with these options."""
    model, dense = build_twins(build)
    return shardtensor.wrap(model, **options), dense


class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.t() @ x


class Adjoint(torch.autograd.Function):
    """As an adjoint solver does, backward calls the module again and differentiates that."""

    @staticmethod
    def forward(ctx, module, x, *parameters):
        ctx.module = module
        ctx.save_for_backward(x, *parameters)
        return module(x).tanh()

    @staticmethod
    def backward(ctx, gradient):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            result = ctx.module(x).tanh()
            return None, *torch.autograd.grad(result, [x, *parameters], gradient, allow_unused=True)


def batch(rank, step=0, width=5):
    """Each rank's batch has its own size."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    rows = torch.randn(2 + rank, width, generator=generator, device="cpu")
    return rows.to(torch.get_default_device())


def backward_twins(model, dense, loss_of):
    """Each rank runs its own loss; the dense twin runs the mean of all the ranks' losses."""
    size = dist.get_world_size()
    loss_of(model, dist.get_rank()).backward()
    (sum(loss_of(dense, rank) for rank in range(size)) / size).backward()


def assert_same_gradients(model, dense, **tolerances):
    for (name, got), want in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert (got.grad is None) == (want.grad is None), name
        if want.grad is not None:
            assert isinstance(got.grad, ShardedTensor), name
            assert_close(got.grad, want.grad.to_dense(), **tolerances)


def tiny_config(kind, **overrides):
    import transformers

    llama = {
        "hidden_size": 16,
        "intermediate_size": 22,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    sizes = {
        "gpt2": {
            "n_embd": 16,
            "n_layer": 2,
            "n_head": 2,
            "n_positions": 64,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        "llama": llama,
        "mixtral": {**llama, "intermediate_size": 24, "num_local_experts": 5},
        "bert": {key: value for key, value in llama.items() if key != "num_key_value_heads"},
        "t5": {"d_model": 16, "d_ff": 22, "d_kv": 8, "num_layers": 2, "num_heads": 2},
    }
    return transformers.AutoConfig.for_model(
        kind, **{"vocab_size": 101, **sizes[kind], **overrides}
    )


def meetings():
    return channel.channel_of(range(dist.get_world_size())).meetings


def calls_in(work):
    """Counts Python calls, except in torch's fake backend, which in 2.16 loops over the ranks."""
    with cProfile.Profile() as profile:
        work()
    return sum(
        count
        for (file, *_), (*_, callers) in pstats.Stats(profile).stats.items()
        for (caller, *_), (count, *_) in callers.items()
        if not (file.endswith("fake.py") or caller.endswith("fake.py"))
    )


@contextlib.contextmanager
def peak_memory():
    """Yield a `Cost` with the rise of resident memory. From here on, freed tensors leave it."""
    if sys.platform != "linux":
        pytest.skip("needs Linux's count of resident memory")
    libc, mmap_threshold = ctypes.CDLL(None), -3
    libc.mallopt(mmap_threshold, 16 << 10)
    gc.collect()
    libc.malloc_trim(0)
    gc.disable()  # a large process seldom collects, so what a cycle holds must count
    try:
        with measured() as cost:
            yield cost
    finally:
        gc.enable()


class MallocFigures(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


@contextlib.contextmanager
def held_memory():
    """`peak_memory` for a few MB, of what malloc has handed out. It can miss a brief peak.

    Resident memory also counts the libraries that the system has paged out and brings back.
    """
    with peak_memory() as cost:
        figures, done = ctypes.CDLL(None).mallinfo2, threading.Event()
        figures.restype, samples = MallocFigures, []

        def sample():
            samples.append((now := figures()).hblkhd + now.uordblks)

        def watch():
            while not done.wait(0.005):
                sample()

        sample()
        (thread := threading.Thread(target=watch)).start()
        try:
            yield cost
        finally:
            done.set()
            thread.join()
    cost.peak_bytes = max(samples) - samples[0]


def letter_tokenizer():
    import tokenizers
    import transformers

    letters = tokenizers.models.BPE({chr(code): code - 32 for code in range(32, 127)}, [])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(letters), eos_token="~", pad_token=" "
    )


def publish_encoder(folder):
    import transformers

    if dist.get_rank() == 0:
        letter_tokenizer().save_pretrained(folder)
        transformers.BertModel(tiny_config("bert")).save_pretrained(folder)
    dist.barrier()
