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
        with pytest.warns(UserWarning, match="is being written to") as caught:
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
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model, _ = build_twins(lambda s=size, m=is_made: build(s, m), lazy=lazy)
            if is_made:  # the first may stay whole, and a lazy second can tell only once filled
                model(torch.ones(size))
            scale(model[1])
        is_tied = torch.equal(model[0].weight.full_tensor(), model[1].weight.full_tensor().t())
        assert is_tied or "given to another" in str(caught[0].message), (size, is_made, lazy)


@on_ranks(2)
def test_an_assignment_inside_gathered_is_watched():
    (model, _), table = build_twins(lambda: nn.Linear(4, 4)), torch.ones(4, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with shardtensor.gathered(model):
            model.weight.data = table
    with pytest.warns(UserWarning, match="still exists"):
        scale(model)


@on_ranks(2)
def test_a_line_warns_once():
    model, _ = build_twins(mlp)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            model[0].weight.data = table = torch.ones(model[0].weight.shape)
            scale(model[0])
    assert len(caught) == 1 and table.all()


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
