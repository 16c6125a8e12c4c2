"""What needs a GPU, on NCCL. One card is enough. With `--device cpu`, a dry run of the tests."""

import contextlib
import os
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from twins import (
    as_on_gpus,
    assert_close,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
)

import shardtensor


def join_nccl(folder):
    rank = dist.get_rank()
    dist.destroy_process_group()
    if torch.cuda.device_count() < 2:  # NCCL refuses two ranks on one card of one host
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(rank % torch.cuda.device_count())
    address = (folder / "store").as_uri()
    dist.init_process_group("cpu:gloo,cuda:nccl", address, rank=rank, world_size=2)


def run_check(name, device, *arguments):
    with as_on_gpus(device == "cpu"):
        globals()[name](device, *arguments)


@pytest.fixture(scope="module")
def device(request):
    chosen = request.config.getoption("--device")
    if chosen is None and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return chosen or "cuda"


@pytest.fixture(scope="module")
def run(device, tmp_path_factory):
    world = ranks.World(2)

    def on_both(function, *arguments):
        for status, report in world.outcomes(function, *arguments, patience=10):
            assert status == "ok", report

    if device == "cuda":
        on_both(join_nccl, tmp_path_factory.mktemp("nccl"))
    yield lambda check, *arguments: on_both(run_check, check.__name__, device, *arguments)
    world.close()


def twins_on(device, build):
    with torch.device(device):
        torch.manual_seed(0)
        dense = build()
    torch.manual_seed(0)
    with shardtensor.init(device=device):
        return build(), dense


DRAWS = {
    "normal": lambda t: t.normal_(1, 2),
    "uniform": lambda t: t.uniform_(-1, 3),
    "bernoulli": lambda t: t.bernoulli_(0.3),
    "exponential": lambda t: t.exponential_(),
    "narrow integers": lambda t: t.random_(0, 100),
    "wide integers": lambda t: t.random_(),
}


def draw(device, dtype):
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


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_draws_have_the_bits_of_one_device(run, dtype):
    run(draw, dtype)


def draw_a_huge_transposed_weight(device):
    def build():
        layer = nn.Linear(*((40_000, 15_001) if device == "cuda" else (40, 15)), bias=False)
        layer.weight.data.t().normal_()
        return layer

    model, dense = twins_on(device, build)
    assert torch.equal(model.weight.to_local(), dense.weight.detach().chunk(2)[dist.get_rank()])


def test_draws_past_two_gibibytes(run):
    run(draw_a_huge_transposed_weight)


def build_unseeded(device, naming):
    torch.manual_seed(0)
    dense = nn.Linear(64, 64, device=device)
    torch.manual_seed(dist.get_rank())
    with (
        torch.device(device) if naming == "around" else contextlib.nullcontext(),
        shardtensor.init(device=device if naming == "init" else None),
        torch.device(device) if naming == "inside" else contextlib.nullcontext(),
    ):
        model = nn.Linear(64, 64, device=device if naming == "factory" else None)
    assert_same_state(model, dense)


@pytest.mark.parametrize("naming", ["init", "around", "inside", "factory"])
def test_ranks_with_other_seeds_agree_however_the_device_is_named(run, naming):
    run(build_unseeded, naming)


def move_and_train(device, wrapped, dtype):
    model, dense = (twin.to(device, dtype) for twin in build_twins(mlp))
    model = shardtensor.wrap(model) if wrapped else model
    for _ in range(2):
        backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device, dtype)).abs().mean())
    assert_same_gradients(model, dense)
    assert_close(*(nn.utils.clip_grad_norm_(twin.parameters(), 0.1) for twin in (model, dense)))
    for twin in (model, dense):
        torch.optim.AdamW(twin.parameters(), fused=not dtype.is_complex).step()
    assert_same_state(model, dense, assert_close)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_model_moves_and_trains(run, wrapped, dtype):
    run(move_and_train, wrapped, dtype)


def step_without_waiting(device):
    model = shardtensor.wrap(
        twins_on(device, mlp)[0], precision=MixedPrecisionPolicy(torch.bfloat16)
    )
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), batch(0).to(device)
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else str
    with contextlib.ExitStack() as stack:
        stack.callback(set_mode, "default")
        for mode, clipping in (("default", nn.utils), ("error", nn.utils), ("error", shardtensor)):
            set_mode(mode)
            model(x).sum().backward()
            norm = clipping.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert norm.isfinite()


def test_the_host_never_waits_in_a_step(run):
    run(step_without_waiting)


def write_differently(device):
    for write in (torch.Tensor.mul_, lambda t, x: torch._foreach_mul_([t], x)):
        model, _ = twins_on(device, mlp)
        write(model[0].weight.data, torch.tensor(1.0 + dist.get_rank(), device=device))
        with pytest.raises(shardtensor.DivergenceError, match=r"0\.weight"):
            model[0].weight.full_tensor()
    model, _ = twins_on(device, mlp)
    model[2].register_forward_pre_hook(lambda m, x: m.bias.data.copy_(x[0][0]) is None or None)
    with pytest.raises(shardtensor.DivergenceError, match=r"2\.bias"):
        shardtensor.wrap(model)(batch(dist.get_rank()).to(device))


def test_writes_that_differ_by_rank_raise(run):
    run(write_differently)


def train_over_gloo(device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        move_and_train(device, True, torch.float32)
    assert sum("gloo" in str(warning.message) for warning in caught) == (device == "cuda")


def test_gloo_carries_a_gpus_tensors_and_says_so_once(device):
    for status, report in ranks.run_doomed(2, train_over_gloo, device):
        assert status == "ok", report
