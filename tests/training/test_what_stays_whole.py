"""What a rank holds whole beside its shards is avoided, or else said once."""

import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import on_accelerators
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import assert_close, batch, build_twins, linears

import shardtensor
from shardtensor.construct.deferral import deferring

WIDTH = 512


def layers(kind=nn.Linear):
    return linears(6, WIDTH, kind)


def said_in_training(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    with warnings.catch_warnings(record=True) as said:
        for _ in range(3):
            model(batch(0, 0, WIDTH)).sum().backward()
            optimizer.step()
    return [str(warning.message) for warning in said]


def hold_every_kind():
    model = shardtensor.wrap(layers())
    assert said_in_training(model) == []
    _teacher, _checkpoint = layers(), [torch.ones(WIDTH, WIDTH) for _ in range(2)]
    _its_optimizer = torch.optim.Adagrad(_teacher[0].parameters())
    model.register_buffer("table", torch.ones(3 << 18))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.state[model[0].bias]["factor"] = torch.ones(1 << 20)
    with shardtensor.on_gather("allow"):
        _own = [
            p.detach().clone().mul_(torch.tensor(dist.get_rank())) for p in model[0].parameters()
        ]
        said = said_in_training(shardtensor.wrap(model), optimizer)
    if dist.get_rank():
        assert said == []
        return
    heading, *lines = "".join(said).splitlines()
    assert len(said) == 1 and heading == "Beside its shards, each rank holds 17 MiB whole."
    kinds = (
        "another model's",
        "optimizer's state: SGD's factor (4 MiB)",
        "buffers: table (3 MiB)",
        "weight's shape",
        "differ",
    )
    for line, kind in zip(lines, kinds, strict=True):
        assert kind in line and line in shardtensor.summary(model)


def test_the_first_rank_says_once_what_is_whole():
    ranks.run_afresh(2, hold_every_kind)


def use_a_teacher_late():
    with deferring():
        model, teacher = shardtensor.DistributedDataParallel(layers()), layers()
    early = said_in_training(model)
    teacher(batch(0, 0, WIDTH))
    return early, said_in_training(model)


def test_a_model_that_is_first_used_after_some_steps_is_named_then():
    (early, late), _ = ranks.run_afresh(2, use_a_teacher_late)
    assert early == [] and len(late) == 1 and "another model's" in late[0]


def build_with_the_old_weight_norm():
    with warnings.catch_warnings(record=True) as said:
        warnings.filterwarnings("ignore", category=FutureWarning)
        with shardtensor.init():
            _model = layers(lambda *sizes: nn.utils.weight_norm(nn.Linear(*sizes)))
    return [str(warning.message) for warning in said]


def test_weights_that_a_hook_leaves_on_its_layer_are_named_after_building():
    (message,), others = ranks.run_afresh(2, build_with_the_old_weight_norm)
    assert "0.weight" in message and "(6 MiB). Use torch.nn.utils.parametrizations" in message
    assert others == []


class Rounding(nn.Linear):
    def forward(self, x):
        return x @ (self.weight + ((self.weight * 64).round() / 64 - self.weight).detach())


class Recomputed(Rounding):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Square(nn.Linear):
    """Its activations have the shape of its weight."""

    def forward(self, x):
        return (x[:1].expand(WIDTH, -1).tanh() @ self.weight.t().to(x.dtype)).tanh()


def keep_functions_of_weights():
    kinds = Square, Recomputed, Rounding
    return [said_in_training(shardtensor.wrap(layers(kind))) for kind in kinds]


def test_functions_of_weights_that_are_kept_get_one_warning():
    first, second = ranks.run_afresh(2, keep_functions_of_weights)
    assert [*map(len, first)] == [0, 0, 1] and not any(second)
    assert "activation checkpointing" in first[2][0]


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@on_accelerators(2)
def test_a_compiled_block_under_autocast_keeps_no_copy_of_its_weights(backend, device):
    torch.compiler.reset()
    model, dense = build_twins(layers, device=device)
    for layer in model:
        layer.forward = torch.compile(layer.forward, backend=backend)
    shardtensor.wrap(model)
    memory, kept = torch.get_device_module(device), []
    for twin in (model, model, dense, dense):
        before = memory.memory_allocated()
        with torch.autocast(device, torch.bfloat16):
            loss = twin(batch(0, 0, WIDTH).to(device)).sum()
        kept.append((memory.memory_allocated() - before) / (2 * WIDTH * WIDTH))
        loss.backward()
    assert kept[1] < 1 and kept[3] >= 5
    assert_close(model[0].weight.grad, dense[0].weight.grad, rtol=2e-2, atol=1e-3)
