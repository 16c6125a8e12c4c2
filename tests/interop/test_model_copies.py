"""Copies of a DDP model are sharded with it, and behave as they do beside torch's class."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import assert_close, assert_cut, assert_same_state, batch

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.construct.deferral import deferring

WIDTH = 260


def build():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(2)))


class Average(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model)


def loss_of(call, step=0):
    return call(batch(dist.get_rank(), step, WIDTH)).square().mean()


def beside_ddp(script, *, seed=0):
    """Returns what the script returns with our class, and then with torch's."""
    results = []
    for context, kind in (
        (deferring, shardtensor.DistributedDataParallel),
        (contextlib.nullcontext, nn.parallel.DistributedDataParallel),
    ):
        torch.manual_seed(seed)
        with context():
            results.append(script(kind))
    return results


def is_sharded(model):
    return all(isinstance(p, ShardedTensor) and not p._store.private for p in model.parameters())


@pytest.mark.parametrize(("seeds", "first_decay"), [(0, 0.5), (1, 0.0), (1, 0.5)])
@on_ranks(2)
def test_a_moving_average_from_before_ddp(seeds, first_decay):
    def script(kind):
        model = build()
        average, seen = Average(model).module, []
        call, optimizer = kind(model), torch.optim.SGD(model.parameters(), 0.5)
        for step, decay in enumerate([first_decay, 0.5, 0.5, 0.5]):
            loss_of(call, step).backward()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_([*average.parameters()], [*model.parameters()], 1 - decay)
                seen.append(loss_of(average))
        return average, torch.stack(seen)

    (ours, got), (dense, want) = beside_ddp(script, seed=seeds * dist.get_rank())
    assert_close(got, want)
    assert is_sharded(ours) == (not seeds or not first_decay)
    assert_same_state(ours, dense, assert_close)


@on_ranks(2)
def test_only_copies_that_all_ranks_have_are_sharded():
    with deferring():
        model, other = build(), build()
        torch.manual_seed(0)
        same_seed, loaded = build(), copy.deepcopy(model).double()
        loaded.load_state_dict({name: t * 2 for name, t in loaded.state_dict().items()})
        own = copy.deepcopy(model).half() if dist.get_rank() == 0 else other
        shardtensor.DistributedDataParallel(model)
    assert [*map(is_sharded, (same_seed, loaded, other, own))] == [True, True, False, False]


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(2)
def test_a_copy_that_is_trained_by_itself_has_its_own_gradients(when):
    def script(kind):
        model = build()
        own = copy.deepcopy(model) if when == "before" else None
        call = kind(model)
        own = own or copy.deepcopy(model)
        optimizer = torch.optim.SGD([*own.parameters(), *model.parameters()], 0.5, 0.9)
        for step in range(3):
            (loss_of(call, step) + loss_of(own, step) * (1 + dist.get_rank())).backward()
            optimizer.step()
        return nn.ModuleList([model, own])

    assert_same_state(*beside_ddp(script), assert_close)


@pytest.mark.filterwarnings("error:Another tensor uses the memory")
@pytest.mark.parametrize("seeds", [0, 1])
@on_ranks(2)
def test_a_copy_that_gets_a_ddp_of_its_own_is_averaged(seeds):
    def script(kind):
        models = nn.ModuleList([first := build(), copy.deepcopy(first)])
        calls, optimizer = [*map(kind, models)], torch.optim.SGD(models.parameters(), 0.5)
        sum(loss_of(call, at) for at, call in enumerate(calls)).backward()
        optimizer.step()
        return models

    ours, dense = beside_ddp(script, seed=seeds * dist.get_rank())
    assert_cut(ours)
    assert_same_state(ours, dense, assert_close)


@on_ranks(2)
def test_a_gradient_for_a_copy_that_was_not_called_is_refused():
    other = copy.deepcopy(shardtensor.DistributedDataParallel(build()).module)
    with pytest.raises(shardtensor.UnsupportedError, match="Freeze the copy"):
        loss_of(lambda x: x @ other[0][0].weight).backward()


@on_ranks(4)
def test_a_shard_group_replicates_across_groups():
    def script(kind):
        options = {"shard_group": 2} if kind is shardtensor.DistributedDataParallel else {}
        models = nn.ModuleList([first := build(), copy.deepcopy(first)])
        loss_of(_call := kind(first, **options)).backward()
        torch.optim.SGD(first.parameters(), 0.5).step()
        return models

    ours, dense = beside_ddp(script)
    assert {2 * p.to_local().numel() / p.numel() for p in ours.parameters()} == {1}
    assert_same_state(ours, dense, assert_close)
    with pytest.raises(shardtensor.UsageError, match="divides the 4 ranks"):
        shardtensor.DistributedDataParallel(build(), shard_group=3)


def detached(model):
    average = copy.deepcopy(model)
    for parameter in average.parameters():
        parameter.detach_()
    return average


def accumulated(model):
    average = build()
    for own, parameter in zip(average.parameters(), model.parameters(), strict=True):
        own.data.mul_(0).add_(parameter.data)
    return average


def evaluated(model):
    loss_of(average := copy.deepcopy(model).requires_grad_(False))
    return average


def of_an_evaluated_model(model):
    average = copy.deepcopy(model)
    loss_of(model)
    return average


@pytest.mark.parametrize("make", [detached, accumulated, evaluated, of_an_evaluated_model])
@on_ranks(2)
def test_other_ways_to_begin_a_moving_average(make):
    def script(kind):
        average = make(model := build())
        kind(model)
        return average

    ours, dense = beside_ddp(script)
    assert is_sharded(ours)
    assert_same_state(ours, dense)
    assert [p.requires_grad for p in ours.parameters()] == [
        p.requires_grad for p in dense.parameters()
    ]


@on_ranks(2)
def test_pieces_of_a_weight_are_saved_as_safetensors(tmp_path):
    """As transformers saves fused experts, under the names that each had in the file."""
    import safetensors.torch

    def script(kind):
        weight = kind(build()).module.state_dict()["0.0.weight"]
        pieces = dict(zip("ab", weight.chunk(2), strict=True))
        with shardtensor.on_gather("allow"):
            safetensors.torch.save_file(pieces, file := tmp_path / str(dist.get_rank()))
        return {name: piece.clone() for name, piece in safetensors.torch.load_file(file).items()}

    torch.testing.assert_close(*beside_ddp(script), rtol=0, atol=0)
