"""The drop-in, and `shardtensor run`, beside torch's DDP."""

import inspect
import io

import pytest
import torch
import torch.distributed as dist
from loops import step_and_clear
from ranks import on_every_device, on_ranks
from torch import nn
from twins import (
    DDP_CLASSES,
    assert_close,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    batch,
    mlp,
)

import scripts
import shardtensor
from shardtensor import ShardedTensor
from shardtensor.interop.hf import saving as hf_saving


def pair(**options):
    for kind in DDP_CLASSES:
        torch.manual_seed(dist.get_rank())
        model = mlp().append(nn.BatchNorm1d(3))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        yield kind(model, **options), optimizer


def train(model, optimizer):
    for step in range(2):
        with model.no_sync():
            model(batch(dist.get_rank(), step + 5)).square().mean().backward()
        model(batch(dist.get_rank(), step)).sin().mean().backward()
        step_and_clear(optimizer)
        with torch.no_grad():
            model.module(batch(dist.get_rank(), step + 9))  # this broadcasts no buffers


@on_every_device(2)
def test_it_trains_as_ddp_does_and_takes_what_that_has_saved():
    (model, optimizer), (reference, theirs) = pair()
    assert isinstance(model, DDP_CLASSES[1]) and isinstance(model.module[0].weight, ShardedTensor)
    train(model, optimizer), train(reference, theirs)
    assert_same_state(model, reference, assert_close)
    train(reference, theirs)
    torch.save([reference.state_dict(), theirs.state_dict()], file := io.BytesIO())
    for target, state in zip(
        (model, optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True
    ):
        target.load_state_dict(state)
    assert isinstance(optimizer.state[model.module[0].weight]["exp_avg"], ShardedTensor)
    train(model, optimizer), train(reference, theirs)
    assert_same_state(model, reference, assert_close)


@on_ranks(2)
def test_what_it_cannot_honour_raises():
    (model, _), _ = pair()
    with pytest.raises(shardtensor.UnsupportedError, match="communication hook"):
        model.register_comm_hook(None, print)
    with pytest.raises(shardtensor.UnsupportedError, match="mixed_precision"):
        DDP_CLASSES[0](mlp(), mixed_precision=object())
    with pytest.raises(TypeError, match="buckets"):
        DDP_CLASSES[0](mlp(), buckets=3)


@on_ranks(2)
def test_parameters_that_ddp_is_told_to_ignore_stay_the_ranks_own():
    model = mlp()
    DDP_CLASSES[1]._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
    own = model[0].bias.data.fill_(dist.get_rank()).clone()
    assert type(DDP_CLASSES[0](model).module[0].bias) is nn.Parameter
    assert_same_bits(model[0].bias, own)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("weights", torch.full((3,), 1.0 + dist.get_rank()))

    def forward(self, x):
        return self.body(x) * self.weights


ARGUMENTS = [
    {},
    {"broadcast_buffers": False},
    {"broadcast_buffers": False, "init_sync": False},
    {"init_sync": False, "bucket_cap_mb": 3, "gradient_as_bucket_view": True, "dim": 1},
    {"forward_sync_buffers": False},
    {"forward_sync_buffers": True, "broadcast_buffers": False, "find_unused_parameters": True},
]
# Sizes of buckets, and objects that torch's class makes for itself.
UNCOMPARED = "reducer", "logger", "module", "bucket_bytes_cap_", "use_side_stream"


@pytest.mark.parametrize("is_built_sharded", [False, True])
@on_every_device(2)
def test_arguments_mean_what_they_do_to_torchs_class(is_built_sharded):
    known = inspect.signature(DDP_CLASSES[1]).parameters.keys()
    places = {} if batch(0).is_cpu else {"device_ids": [batch(0).device]}
    for options in (given | places for given in ARGUMENTS if given.keys() <= known):
        models = []
        for kind in DDP_CLASSES:
            torch.manual_seed(0)
            with shardtensor.init(enabled=is_built_sharded and kind is DDP_CLASSES[0]):
                module = Weighted()
            models.append(kind(module, **options))
        assert_same_state(*models)
        for name in (name for name in vars(models[1]) if not name.startswith("_")):
            got, want = (getattr(model, name) for model in models)
            assert name.startswith(UNCOMPARED) or repr(got) == repr(want), name
        assert models[0].will_sync_module_buffers() == models[1].will_sync_module_buffers()
        assert_close(*(model(batch(0)) for model in models))
        for model in models:
            model.module.weights.add_(dist.get_rank())
            model._sync_buffers()
        assert_same_state(*models)


@on_ranks(2)
def test_bad_arguments_raise_before_anything_is_sharded():
    torch.manual_seed(dist.get_rank())
    model, mesh = mlp(), dist.init_device_mesh("cpu", (2,))
    for options, text in (
        ({"init_sync": False}, r"different values of 0\.weight"),
        ({"device_mesh": mesh, "process_group": dist.group.WORLD}, "not both"),
        ({"device_ids": [0, 1]}, "one device"),
    ):
        with pytest.raises(shardtensor.ShardError, match=text):
            DDP_CLASSES[0](model, **options)
    with pytest.raises(shardtensor.UsageError, match="first forward"):
        DDP_CLASSES[0](nn.Sequential(model, nn.LazyLinear(2)))
    assert all(type(p) is nn.Parameter for p in model.parameters())


@on_ranks(2)
def test_the_reducer_has_a_backward_averaged_whose_forward_ran_under_no_sync():
    models = [model for model, _ in pair()]
    for model in models:
        with model.no_sync():
            first, second = (model(batch(dist.get_rank(), step)).sin().sum() for step in (0, 1))
        first.backward()
        model.reducer.prepare_for_backward([])  # as accelerate's trigger_sync_in_backward does
        second.backward()
    assert_same_gradients(*models)
    with pytest.raises(shardtensor.UnsupportedError, match="_remove_autograd_hooks"):
        models[0]._remove_autograd_hooks()


@on_ranks(2)
def test_a_parameter_that_is_added_afterwards_is_the_ranks_own():
    pairs = list(pair())
    for model, _ in pairs:
        torch.manual_seed(0)
        model.module.append(nn.Linear(3, 2))(batch(0))
        model(batch(dist.get_rank())).sin().sum().backward()
    assert_close(*(model.module[-1].weight.grad for model, _ in pairs))


@on_ranks(2)
def test_buffers_that_were_compared_or_saved_can_still_be_resized(tmp_path):
    model = DDP_CLASSES[0](Weighted())
    model(batch(0))
    model.module.body[0].bias.data[:3] += model.module.weights
    shardtensor.save(model, tmp_path / "ours")
    hf_saving.save_weights(model.module, tmp_path / "safetensors")
    assert model.module.weights.resize_(1000).numel() == 1000


BUILDS = {
    "small": mlp,
    "large": lambda: (nn.Embedding(3000, 101), torch.rand(7), nn.Linear(700, 300)),
    "spare normal": lambda: nn.Embedding(1, 3, dtype=torch.float64),
    "seeded inside": lambda: (torch.manual_seed(5), mlp()),
}


@pytest.mark.parametrize("name", BUILDS)
@on_ranks(2)
def test_each_ranks_generator_leaves_init_where_the_plain_model_would(name):
    draws = []
    for is_sharded in (False, True):
        torch.manual_seed(10 + dist.get_rank())
        with shardtensor.init(enabled=is_sharded):
            BUILDS[name]()
        draws.append(torch.cat([torch.randn(3, dtype=torch.float64), torch.rand(700)]))
    assert_same_bits(*draws)


LATE = """
import sys, time, torch, shardtensor
def main():
    model = shardtensor.DistributedDataParallel(torch.nn.Linear(4, 4, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    if torch.distributed.get_rank() == 0:
        time.sleep(2)
        print("momentum", optimizer.state_dict()["state"][0]["momentum_buffer"].sum().item())
main()
"""


def test_the_first_rank_saves_an_optimizer_after_the_others_have_returned(tmp_path):
    (script := tmp_path / "late.py").write_text(LATE)
    assert "momentum 16.0" in scripts.finish(scripts.start(2, script))[0]
