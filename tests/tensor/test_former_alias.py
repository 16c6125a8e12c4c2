"""After `p.data = x`, a write to `p` does not leave a plain `x` behind in silence."""

import itertools
import warnings

import pytest
import torch
from ranks import on_ranks
from torch import nn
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
def test_the_first_write_warns_of_a_buffer_that_is_left_behind():
    takes = lambda table: table, lambda table: table.data, torch.t
    for size, take, write in itertools.product(SIZES, takes, (scale, step, scale_gathered)):
        with shardtensor.init():
            layer = tied_to_buffer(size, take)
        with pytest.warns(UserWarning, match="weight is being written to") as caught:
            write(layer)
            write(layer)
        assert [warning.filename for warning in caught] == [__file__]


@on_ranks(2)
def test_a_flat_vector_is_left_behind_too():
    model, _ = build_twins(mlp)
    vector = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    vector_to_parameters(vector, model.parameters())
    with pytest.warns(UserWarning, match="still exists"):
        scale(model[0])


@on_ranks(2)
def test_there_is_no_warning_for_a_source_that_is_gone_or_for_a_read():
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
