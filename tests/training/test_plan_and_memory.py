"""A unit is planned once, and what outdates its plan frees its memory."""

import copy
import gc
import io
import pickletools
import zipfile
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import output_sum, train_twins
from ranks import on_accelerators, on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from twins import (
    assert_close,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    linears,
    mlp,
    no_gather,
)

import shardtensor
from shardtensor.training import unit
from shardtensor.training.unit import UNIT


def blocks(width=128, count=6):
    return linears(count, width, bias=False)


@on_ranks(2)
def test_steady_steps_plan_nothing_and_keep_their_links():
    model, dense = build_twins(mlp)
    optimizer, nodes = torch.optim.AdamW(shardtensor.wrap(model).parameters()), []
    model[0].register_forward_pre_hook(
        lambda layer, _: nodes.append(torch.Tensor.grad_fn.__get__(layer.weight))
    )
    with mock.patch.object(unit, "UnitPlan", wraps=unit.UnitPlan) as planning:
        train_twins(model, dense, [optimizer], 3, output_sum)
        assert planning.call_count == 0 and nodes[0] is nodes[2]
        model[2].bias = nn.Parameter(model[2].bias.detach() * 2)
        model(batch(0))
        assert planning.call_count == 1


@pytest.mark.parametrize("way", ["cpu", "bfloat16"])
@on_accelerators(2)
def test_a_move_or_a_cast_frees_the_shards_and_what_is_kept(device, way):
    model, module = build_twins(blocks, device=device)[0], torch.get_device_module(device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    with torch.no_grad():
        shardtensor.wrap(model, keep_gathered="1GiB")(batch(0, width=128).to(device))
    gc.collect()
    before = module.memory_allocated()
    getattr(model, way)()
    assert before - module.memory_allocated() >= size * (1.5 if way == "cpu" else 1.25)


@on_ranks(2)
def test_deep_copies_share_the_budget_and_let_go_of_what_is_outdated():
    def kept(twin):
        return sum(vars(block)[UNIT].memory.gathered is not None for block in twin)

    model = shardtensor.wrap(build_twins(blocks)[0], keep_gathered=8 * 128 * 128 * 4)
    copies = [copy.deepcopy(model) for _ in range(2)]
    with torch.no_grad():
        for twin in (*copies, model):
            twin(batch(0, width=128))
        assert (kept(model), sum(map(kept, copies))) == (6, 2)
        for average in copies:
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.1)
        model(batch(0, width=128))
    assert (kept(model), sum(map(kept, copies))) == (6, 0)


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = blocks(1100, 8)

    def forward(self):
        return [parameter.detach().norm() for parameter in self.parameters()]


@both_ways
@on_accelerators(2)
def test_a_forward_that_walks_over_the_parameters_holds_few_of_them(device, wrapped):
    (model, dense), module = build_twins(Logging, device=device), torch.get_device_module(device)
    model = shardtensor.wrap(model) if wrapped else model
    module.reset_peak_memory_stats()
    before, norms = module.memory_allocated(), model()
    assert module.max_memory_allocated() - before < 3.5 * model.body[0].weight.nbytes
    torch.testing.assert_close(norms, dense())


class Looping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = blocks(1100, 2)

    def forward(self, x, count):
        for _ in range(count):
            for layer in self.layers:
                x = nn.functional.linear(x, layer.weight)
        return x


@on_ranks(2)
def test_a_loop_over_large_weights_gathers_equally_often_however_long_it_runs():
    model, dense = build_twins(Looping)
    backward_twins(model, dense, lambda m, rank: m(batch(rank, width=1100), 3 + 2 * rank).sum())
    assert_close(model.layers[0].weight.grad, dense.layers[0].weight.grad)


@on_ranks(2)
def test_a_moving_average_that_is_a_module_gathers_nothing():
    class Average(nn.Module):
        @torch.no_grad()
        def forward(self, shadow, weight):
            shadow.sub_(0.25 * (shadow - weight))

    results = []
    with no_gather():
        for twin in build_twins(mlp):
            results.append(torch.zeros_like(twin[0].weight.detach()))
            Average()(results[-1], twin[0].weight)
        assert isinstance(results[0].to_local(), torch.Tensor)
    assert_close(*results)


@on_ranks(2)
def test_a_pickled_model_names_none_of_our_classes():
    model, dense = build_twins(mlp)
    shardtensor.wrap(model, precision=MixedPrecisionPolicy(torch.float64), keep_gathered="1MB")
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    ours = {name.split()[1] for name in names if name.startswith("shardtensor")}
    assert ours and not any(name[0].isupper() for name in ours), ours
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert vars(loaded)[UNIT].settings.precision.param_dtype is torch.float64
    assert_close(loaded(batch(0)), dense(batch(0)))


def train_and_end(device):
    hooks = nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks
    with shardtensor.init():
        model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5, device=device))
    model[1].register_forward_pre_hook(lambda _, args: args[0].to(device))
    model(batch(0)).sum().backward()
    assert all(hooks) and not torch.autograd.is_multithreading_enabled()
    dist.destroy_process_group()
    del model
    gc.collect()
    nn.Identity()(None)
    assert not any(hooks) and torch.autograd.is_multithreading_enabled()


def test_what_was_changed_in_torch_is_put_back_after_the_process_group():
    ranks.run_afresh(1, train_and_end, ranks.accelerator, on=ranks.accelerator)
