"""What differs on an accelerator. It is the simulated one, or with `--device cuda` one GPU."""

import argparse
import contextlib
import copy
import gc
import sys
import threading
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import step_and_clear
from ranks import on_accelerators
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.multiprocessing.reductions import StorageWeakRef
from twins import (
    assert_close,
    assert_cut,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    mlp,
)

import shardtensor
from shardtensor import DivergenceError, MismatchError, UnsupportedError
from shardtensor.comm.readback import Readback

HALF = MixedPrecisionPolicy(torch.bfloat16)

# Building

DRAWS = {
    "normal": lambda t: t.normal_(1, 2),
    "uniform": lambda t: t.uniform_(-1, 3),
    "bernoulli": lambda t: t.bernoulli_(0.3),
    "exponential": lambda t: t.exponential_(),
    "narrow integers": lambda t: t.random_(0, 100),
    "wide integers": lambda t: t.random_(),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@on_accelerators(2)
def test_draws_have_the_bits_of_one_device(dtype, device):
    # Philox's kernels make several passes over a tensor of this size.
    dense = torch.zeros((2003, 1501) if device == "cuda" else (23, 15), dtype=dtype, device=device)
    tensor = shardtensor.shard(dense)
    for fill in DRAWS.values():
        for view in (torch.detach, torch.t, lambda t: t[3:17], lambda t: t[::3, 1::2]):
            following = []
            for twin in (tensor, dense):
                torch.manual_seed(1)
                fill(view(twin))
                following.append(torch.rand(3, device=device))
            assert_same_bits(tensor, dense)
            assert_same_bits(*following)


@on_accelerators(2)
def test_a_transposed_draw_has_them_past_two_gibibytes_of_philox(device):
    def build():
        layer = nn.Linear(*((40_000, 15_001) if device == "cuda" else (40, 15)), bias=False)
        layer.weight.data.t().normal_()
        return layer

    model, dense = build_twins(build, device=device)
    assert torch.equal(model.weight.to_local(), dense.weight.detach().chunk(2)[dist.get_rank()])


@pytest.mark.parametrize("naming", ["init", "around", "inside", "factory"])
@on_accelerators(2)
def test_ranks_with_other_seeds_agree_however_the_device_is_named(naming, device):
    dense = nn.Linear(64, 64, device=device)
    torch.manual_seed(dist.get_rank())
    with (
        torch.device(device) if naming == "around" else contextlib.nullcontext(),
        shardtensor.init(device=device if naming == "init" else None),
        torch.device(device) if naming == "inside" else contextlib.nullcontext(),
    ):
        model = nn.Linear(64, 64, device=device if naming == "factory" else None)
    assert_same_state(model, dense)


def legacy_layer():
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.Tensor(6, 4).zero_())
    nn.init.xavier_uniform_(layer.weight)
    return layer


def emptied_layer():
    layer = nn.Linear(4, 6, device="meta").to_empty(device="cpu")
    layer.reset_parameters()
    return layer


ON_THE_CPU = {
    "by name": lambda: nn.Linear(4, 6, device="cpu"),
    "large": lambda: nn.Embedding(300, 300, device="cpu"),
    "legacy": legacy_layer,
    "to_empty": emptied_layer,
}


@pytest.mark.parametrize("name", ON_THE_CPU)
@on_accelerators(2)
def test_a_parameter_that_one_process_has_on_the_cpu_stays_there(name, device):
    model, dense = build_twins(
        lambda: nn.Sequential(ON_THE_CPU[name](), nn.Linear(3, 3)), device=device
    )
    assert model[0].weight.is_cpu and not model[1].weight.is_cpu
    assert_cut(model)
    assert_same_state(model, dense)


@on_accelerators(2)
def test_a_meta_model_joins_the_first_ranks_on_its_own_device(device):
    dense = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4)).to(device)
    dense[1].running_mean.normal_()
    model = copy.deepcopy(dense).to(device if dist.get_rank() == 0 else "meta")
    for twin in (model, dense):
        twin.register_buffer("repeated", twin[1].running_mean[1:].expand(2, 3))
    shardtensor.shard(model)
    for twin in (model, dense):
        twin[1].running_mean.add_(1)
    assert_same_state(model, dense)
    backward_twins(model.eval(), dense.eval(), lambda m, rank: m(batch(rank).to(device)).sum())
    assert_same_gradients(model, dense)


@on_accelerators(2)
def test_a_lazy_model_that_moves_is_still_drawn_on_the_cpu(device):
    model, dense = build_twins(lambda: nn.Linear(9, 9), lazy=True)
    filled = shardtensor.materialize(model, into=nn.Linear(9, 9, device=device))
    assert_same_state(filled, dense.to(device))
    assert_same_state(model.to(device), dense)


@pytest.mark.parametrize("dtype", [torch.int16, torch.float8_e8m0fnu, torch.complex64])
@on_accelerators(2)
def test_dtypes_that_nccl_lacks_are_gathered(dtype, device):
    dense = torch.arange(48.0).view(8, 6).to(dtype).to(device)
    assert_same_bits(shardtensor.shard(dense), dense)


@on_accelerators(1)
def test_a_readback_waits_for_its_own_copy(device):
    assert Readback(torch.full((2,), 3.0, device=device)).value().tolist() == [3, 3]


MASK, ROWS = torch.tensor([True, False, False, True, True]), torch.tensor([4, 0])
FROM_THE_CPU = {
    "mask": lambda t: t.__setitem__(MASK, 2),
    "mask of elements": lambda t: t.__setitem__(MASK[:, None] & MASK[:3], 2),
    "mask and values": lambda t: t.__setitem__(MASK, t.new_ones(3, 3)),
    "sharded mask": lambda t: t.__setitem__(
        shardtensor.shard(MASK) if isinstance(t, shardtensor.ShardedTensor) else MASK, 2
    ),
    "rows": lambda t: t.__setitem__(ROWS, 2),
    "read": lambda t: t[:3].copy_(t[MASK] + t[ROWS].sum()),
    "copy": lambda t: t.copy_(torch.arange(3.0)),
    "number": lambda t: t.mul_(torch.tensor(2.0)).masked_fill_(t > 0, torch.tensor(1.0)),
}


@pytest.mark.parametrize("name", FROM_THE_CPU)
@on_accelerators(2)
def test_operands_on_the_cpu_work_where_torch_takes_them(name, device):
    dense = torch.randn(5, 3, device=device)
    tensor = shardtensor.shard(dense)
    for twin in (tensor, dense):
        FROM_THE_CPU[name](twin)
    assert_same_bits(tensor, dense)


# Training


def move_and_train(wrapped, dtype, device):
    model, dense = (twin.to(device, dtype) for twin in build_twins(mlp))
    model = shardtensor.wrap(model) if wrapped else model
    for _ in range(2):
        backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device, dtype)).abs().mean())
    assert_same_gradients(model, dense)
    assert_close(*(nn.utils.clip_grad_norm_(twin.parameters(), 0.1) for twin in (model, dense)))
    for twin in (model, dense):
        torch.optim.AdamW(twin.parameters(), fused=not dtype.is_complex).step()
    assert_same_state(model, dense, assert_close)


@pytest.mark.filterwarnings("ignore:Complex modules are a new feature")
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@both_ways
@on_accelerators(2)
def test_a_model_moves_and_trains(wrapped, dtype, device):
    move_and_train(wrapped, dtype, device)


def train_over_gloo(device):
    ranks.prepare_device(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        move_and_train(True, torch.float32, device)
    assert sum("gloo" in str(warning.message) for warning in caught) == 1


def test_gloo_carries_a_devices_tensors_and_says_so_once():
    ranks.run_afresh(2, train_over_gloo, ranks.accelerator)


@contextlib.contextmanager
def never_waiting(device):
    module = torch.get_device_module(device)
    set_busy = getattr(module, "set_busy", bool)  # on a GPU, waits for events go unnoticed
    module.set_sync_debug_mode("error")
    set_busy(True)
    try:
        yield
    finally:
        module.set_sync_debug_mode("default")
        set_busy(False)


@pytest.mark.parametrize("clipping", ["torch's", "ours"])
@pytest.mark.parametrize("implementation", ["fused", "foreach"])
@pytest.mark.parametrize("policy", [None, HALF], ids=["float32", "bfloat16"])
@on_accelerators(1, 2)
def test_the_host_never_waits_in_a_steady_step(policy, implementation, clipping, device):
    gc.collect()  # an earlier test's model shares the schedule for as long as it lives
    model, _ = build_twins(lambda: nn.Sequential(mlp(), nn.BatchNorm1d(3)), device=device)
    shardtensor.wrap(model, precision=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **{implementation: True})
    x, clip = batch(0).to(device), (shardtensor if clipping == "ours" else nn.utils).clip_grad_norm_

    def step():
        model(x).sum().backward()
        model(x).sum().backward()
        norm = clip(model.parameters(), 1.0)
        step_and_clear(optimizer)
        return norm

    step()
    model[1].bias.full_tensor()  # reads the numbers that would be due during the next step
    with never_waiting(device):
        norm = step()
    assert norm.isfinite()


@pytest.mark.parametrize("clipping", ["torch's", "ours"])
@on_accelerators(2)
def test_a_clip_that_one_rank_repeats_alone_raises(clipping, device):
    model = shardtensor.wrap(build_twins(mlp, device=device)[0])
    x, clip = batch(0).to(device), (shardtensor if clipping == "ours" else nn.utils).clip_grad_norm_
    for _ in range(3):
        model(x).sum().backward()
        clip(model.parameters(), 1e9)
    if clipping == "ours":
        with pytest.raises(MismatchError, match=r"(?s)rank 0.*2-norm.*rank 1.*forward"):
            clip(model.parameters(), 1e9) if dist.get_rank() == 0 else model(x)
        return
    if dist.get_rank() == 0:
        clip(model.parameters(), 1e9)  # it reads alone, and its write changes nothing
    model(x).sum().backward()
    if dist.get_rank() == 0:
        clip(model.parameters(), 1e-3)
    with pytest.raises(DivergenceError, match=r"gradient of 0\.weight"):
        torch.optim.SGD(model.parameters(), 1).step()


@on_accelerators(2)
def test_writes_that_differ_by_rank_raise(device):
    for write in (torch.Tensor.mul_, lambda t, x: torch._foreach_mul_([t], x)):
        model, _ = build_twins(mlp, device=device)
        write(model[0].weight.data, torch.tensor(1.0 + dist.get_rank(), device=device))
        with pytest.raises(DivergenceError, match=r"0\.weight"):
            shardtensor.full_state_dict(model, rank=0)
    model, _ = build_twins(mlp, device=device)
    model[2].register_forward_pre_hook(lambda m, x: m.bias.data.copy_(x[0][0]) is None or None)
    with pytest.raises(DivergenceError, match=r"2\.bias"):
        shardtensor.wrap(model)(batch(dist.get_rank()).to(device))


class TwoDevices(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = mlp(), nn.Embedding(4, 3, device="cpu")
        self.head = nn.Linear(3, 2)  # in one unit with the table

    def forward(self, x):
        return self.head(self.body(x) + self.table(torch.tensor(1)).to(x.device)).square().mean()


def train_on_two_devices(wrapped, device):
    model, dense = build_twins(TwoDevices, device=device)
    model, threads = shardtensor.wrap(model) if wrapped else model, set()
    for parameter in model.parameters():
        parameter.register_hook(lambda _: threads.add(threading.current_thread()))
    for _ in range(3):
        backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device)))
    assert len(threads) == 1
    assert_same_gradients(model, dense)
    norm = shardtensor.clip_grad_norm_(model.parameters(), 0.1)
    assert_close(norm.cpu(), nn.utils.clip_grad_norm_(dense.parameters(), 0.1).cpu())
    assert_same_gradients(model, dense)


@both_ways
def test_parameters_on_the_cpu_and_on_a_device_train_together(wrapped):
    ranks.run_afresh(2, train_on_two_devices, wrapped, ranks.accelerator, on=ranks.accelerator)


class Summing(nn.Module):
    """On request, a collective adds up one of its parameters, which torch does not count."""

    def __init__(self):
        super().__init__()
        self.first, self.small = nn.Parameter(torch.randn(5)), nn.Parameter(torch.randn(5))
        self.large = nn.Parameter(torch.randn(5, 5))

    def forward(self, x, name=None):
        if name:
            dist.all_reduce(getattr(self, name).detach())
        return (x + self.first) @ self.large + self.small


@pytest.mark.parametrize("name", ["small", "large"])
@on_accelerators(2)
def test_an_uncounted_write_lands_if_a_units_first_forward_in_a_mode_has_one(name, device):
    model, dense = build_twins(Summing, device=device)
    x, outputs = batch(0).to(device), []
    for twin in (shardtensor.wrap(model), dense):
        twin.eval()(x)
        outputs.append([twin.train()(x, written) for written in (name, None, name, None)])
    torch.testing.assert_close(*outputs)
    assert_same_state(model, dense)


USES = {
    "forward": lambda m, x, p: m(x),
    "optimizer": lambda m, x, p: torch._foreach_mul_([p.data], 2),
    "sum": lambda m, x, p: p.sum(),
    "copy": lambda m, x, p: p.cpu(),
    "to_local": lambda m, x, p: p.to_local(),
    "state dict": lambda m, x, p: shardtensor.full_state_dict(m),
}


def write_late(name, use, device):
    model, dense = build_twins(Summing, device=device)
    x = batch(0).to(device)
    shardtensor.wrap(model)(x)
    model(x, name)
    torch.accelerator.synchronize()
    # Only the parts of a step are content with a check that the device has not finished.
    with (
        mock.patch.object(Readback, "has_arrived", use in ("forward", "optimizer")),
        pytest.raises(UnsupportedError, match=rf"wrote to {name}\b.*`.data`"),
    ):
        USES[use](model, x, getattr(model, name))
    if use != "forward":  # which leaves the ranks out of step
        assert_same_bits(model.first, dense.first)
        model.load_state_dict(dense.state_dict())
        assert_close(model(x), dense(x))


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", ["small", "large"])
def test_an_uncounted_write_that_begins_later_raises_at_the_next_use(name, use):
    run = ranks.run_afresh if use == "forward" else ranks.run
    run(2, write_late, name, use, ranks.accelerator, on=ranks.accelerator)


class Flattened(nn.RNN):
    """Torch's `flatten_parameters()` is this, after checks that let only cuDNN's tensors pass."""

    def flatten_parameters(self):
        if self._flat_weights[0].device.type != "sim":
            return super().flatten_parameters()
        with torch.no_grad():
            torch._cudnn_rnn_flatten_weight(self._flat_weights, 4, 5, 1, 6, 0, 1, False, False)

    def forward(self, x):
        self.flatten_parameters()  # as torch's own warning tells users to
        return super().forward(x)[0]


@pytest.mark.parametrize("way", ["unwrapped", "wrapped", "sharded later", "moved"])
@on_accelerators(2)
def test_an_rnn_trains_and_gathers_no_more_for_being_flattened(way, device):
    model, dense = build_twins(lambda: Flattened(5, 6), device="cpu" if way == "moved" else device)
    model, dense = copy.deepcopy(dense) if way == "sharded later" else model, dense.to(device)
    with shardtensor.on_gather("raise"):
        shardtensor.shard(model.to(device)).flatten_parameters()
    model = model if way == "unwrapped" else shardtensor.wrap(model)
    for _ in range(2):
        with shardtensor.trace() as record:
            backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device)).sum())
    gathered = sum(event.nbytes for event in record.events if event.kind == "gather")
    assert gathered <= 2 * sum(parameter.nbytes for parameter in dense.parameters()), record.events
    assert_same_gradients(model, dense)
    with shardtensor.gathered(model, only_rank=0):
        assert model.bias_hh_l0.is_cpu == (dist.get_rank() == 0)
    assert_cut(model)
    assert_same_state(model, dense)


@on_accelerators(2)
def test_a_flattened_rnn_keeps_no_whole_weights_for_backward(device):
    (model, _), memory = build_twins(lambda: Flattened(5, 6), device=device), []
    model.register_forward_hook(
        lambda m, *_: memory.append(StorageWeakRef(m.weight_hh_l0.untyped_storage()))
    )
    output = shardtensor.wrap(model)(batch(0).to(device))
    assert memory[0].expired() and output.requires_grad


@on_accelerators(2)
def test_an_rnn_that_one_rank_skips_is_no_write_and_meets_other_sharded_tensors(device):
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.outside = Flattened(5, 6), [nn.Linear(5, 6).weight]

        def forward(self, x, is_used):
            both = self.rnn.weight_ih_l0 * self.outside[0]
            return both.sum() + (self.rnn(x).sum() if is_used else 0)

    model, dense = build_twins(Optional, device=device)
    shardtensor.wrap(model, units=[])
    backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device), rank))
    assert_same_gradients(model, dense)
    assert_close(model.outside[0].grad, dense.outside[0].grad)


def run_benchmark(job, device):
    dist.destroy_process_group()
    sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
    import gpu

    options = argparse.Namespace(device=device, gigabytes=150, tokens=8, steps=1)
    # FSDP2's side draws through DTensor, which needs Philox.
    return getattr(gpu, job)("shardtensor", "tiny", 8, options)["peak"] * gpu.GIB


def test_the_benchmark_for_gpus_runs_and_counts_the_devices_memory():
    device = ranks.accelerator
    (built,), (trained,) = (
        ranks.run_afresh(1, run_benchmark, job, device, on=device) for job in ("build", "train")
    )
    share = 4 * 147_776 / 8
    assert share <= built < 4 * share < trained
