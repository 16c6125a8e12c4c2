"""After `p.data = x`, a write to `p` or to a plain `x` reaches the other, or raises."""

import itertools
import warnings

import pytest
import torch
from ranks import on_every_device, on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import vector_to_parameters
from twins import assert_same_state, build_twins, mlp

import shardtensor

# The second is large enough for a factory to put it off.
SIZES = 4, 300


def tied_to_buffer(size, take):
    layer = nn.Linear(size, size)
    layer.register_buffer("table", torch.randn(size, size))
    layer.weight.data = take(layer.table)
    return layer


def scale(layer):
    layer.weight.data.mul_(2)


def step(layer):
    layer.weight.grad = torch.ones_like(layer.weight)
    torch.optim.SGD(layer.parameters(), foreach=True).step()


def scale_gathered(layer):
    with shardtensor.gathered(layer):
        scale(layer)


@on_ranks(2)
def test_a_buffer_that_was_assigned_follows_the_parameter():
    takes = lambda table: table, lambda table: table.data, torch.t
    for size, take, write in itertools.product(SIZES, takes, (scale, step, scale_gathered)):
        model, dense = build_twins(lambda size=size, take=take: tied_to_buffer(size, take))
        for twin in (model, dense):
            write(twin)
            twin.table[0].add_(1)
        assert_same_state(model, dense)


@on_ranks(2)
def test_a_flat_vector_raises_once_it_cannot_follow():
    model, _ = build_twins(mlp)
    vector = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    vector_to_parameters(vector, model.parameters())
    assert not vector.any()
    scale(model[0])
    with pytest.raises(shardtensor.UnsupportedError, match=r"0\.weight.*vector\.clone"):
        vector.sum()


@pytest.mark.parametrize("is_dropped", [False, True])
@on_every_device(2)
def test_an_uncounted_write_to_the_source_raises_at_the_next_read(is_dropped):
    (model, _), other = build_twins(lambda: nn.Linear(4, 4)), torch.ones(4, 4)
    model.weight.data = other.data
    assert model.weight.sum() == 16
    other.data.mul_(3)
    memory = StorageWeakRef(other.untyped_storage())
    if is_dropped:
        del other
    with pytest.raises(shardtensor.UnsupportedError, match="written to since"):
        model.weight.sum()
    assert memory.expired() == is_dropped


@on_ranks(2)
def test_a_source_that_is_dropped_is_freed_at_once():
    (model, _), source = build_twins(lambda: nn.Linear(4, 4)), torch.ones(4, 4)
    model.weight.data, memory = source.t(), StorageWeakRef(source.untyped_storage())
    del source
    assert memory.expired()


@on_ranks(2)
def test_a_source_that_is_gone_or_only_read_changes_nothing():
    def build(size):
        layer = nn.Linear(size, size)
        layer.weight.data = torch.randn(size, size)
        scale(layer)
        return nn.Sequential(
            layer, tied_to_buffer(size, torch.clone), tied_to_buffer(size, torch.t)
        )

    for size, lazy in itertools.product(SIZES, (False, True)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            model, dense = build_twins(lambda size=size: build(size), lazy=lazy)
            scale(model[1]), scale(dense[1])
            assert_same_state(model, dense)


@on_ranks(2)
def test_the_remedy_keeps_the_tie():
    def build():
        layer = nn.Linear(4, 4)
        layer.register_buffer("table", torch.empty(0))
        layer.table.data = layer.weight.data
        return layer

    model, dense = build_twins(build)
    scale(model), scale(dense)
    assert_same_state(model, dense)


@on_ranks(2)
def test_two_parameters_that_were_given_one_tensor_are_not_untied_in_silence():
    def build(size, is_first_made_from_it):
        first, second, table = nn.Linear(size, size), nn.Linear(size, size), torch.randn(size, size)
        if is_first_made_from_it:
            first.weight = nn.Parameter(table)
        else:
            first.weight.data = table
        second.weight.data = table.t()
        return nn.Sequential(first, second)

    for size, is_made, lazy in itertools.product(SIZES, (False, True), (False, True)):
        model, dense = build_twins(lambda s=size, m=is_made: build(s, m), lazy=lazy)
        scale(model[1]), scale(dense[1])
        try:
            assert_same_state(model, dense)  # the first may have stayed whole
        except shardtensor.UnsupportedError as error:
            assert "0.weight was given the memory of another tensor" in str(error)


@on_ranks(2)
def test_an_assignment_inside_gathered_is_watched():
    (model, _), table = build_twins(lambda: nn.Linear(4, 4)), torch.ones(4, 4)
    with shardtensor.gathered(model):
        model.weight.data = table
    scale(model)
    table.add_(1)
    assert table.tolist() == model.weight.tolist() == [[3] * 4] * 4


@on_ranks(2)
def test_a_lazy_parameter_that_is_not_split_keeps_the_tie():
    def build():
        layer = nn.Module()
        layer.weight = nn.Parameter(torch.ones(()))
        layer.register_buffer("table", torch.tensor(2.0))
        layer.weight.data = layer.table
        return layer

    model, dense = build_twins(build, lazy=True)
    scale(model), scale(dense)
    assert_same_state(model, dense)
