"""`on_gather`, `trace` and `gathered`."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_every_device, on_ranks
from torch import nn
from twins import assert_same_bits, assert_same_state, build_twins, mlp, whole

import shardtensor


@on_every_device(2)
def test_a_forbidden_gather_names_parameter_operator_size_and_line():
    model, _ = build_twins(mlp)
    with shardtensor.on_gather("raise"):
        with pytest.raises(shardtensor.GatherError) as caught:
            torch.linalg.qr(model[2].weight)
        with shardtensor.on_gather("allow"):
            torch.linalg.qr(model[2].weight)
        model[2].weight.full_tensor()
    for part in (
        "2.weight",
        "linalg_qr",
        "7 x 7, 196 B",
        "test_control.py",
        "torch.linalg.qr(model",
    ):
        assert part in str(caught.value)


@on_every_device(2)
def test_a_gather_in_a_constructor_is_named_as_far_as_is_known():
    with shardtensor.trace() as record, shardtensor.init():
        layer = nn.Linear(3, 3)
        layer.weight.tolist()
        model = nn.ModuleDict({"encoder": nn.Sequential(layer)})
        model["encoder"][0].weight.tolist()
    assert [event.name for event in record.events] == ["Linear.weight", "encoder.0.weight"]


@on_every_device(2)
def test_by_default_a_large_gather_outside_forward_warns_once_for_a_line():
    with shardtensor.init():
        layer = nn.Linear(1024, 1024)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(torch.ones(1024)).sum().backward()
        layer.bias.flip(0)
        for _ in range(2):
            layer.weight.flip(0)
    assert [warning.category for warning in caught] == [shardtensor.GatherWarning]


@on_every_device(2)
def test_the_environment_sets_the_default():
    model, _ = build_twins(mlp)
    with (
        mock.patch.dict(os.environ, SHARDTENSOR_ON_GATHER="warn"),
        pytest.warns(shardtensor.GatherWarning),
    ):
        model[0].weight.tolist()
    with (
        mock.patch.dict(os.environ, SHARDTENSOR_ON_GATHER="loudly"),
        pytest.raises(shardtensor.UsageError),
    ):
        model[0].weight.tolist()


@on_every_device(2)
def test_traces_nest():
    model, _ = build_twins(mlp)
    with shardtensor.trace() as outer:
        model[0].bias.tolist()
        with shardtensor.trace() as inner:
            model[0].weight.full_tensor()
    assert [(e.name, e.nbytes) for e in outer.events] == [("0.bias", 28), ("0.weight", 140)]
    assert inner.events == outer.events[1:]


@on_ranks(1, 3)
def test_one_rank_reads_and_writes_inside_gathered():
    model, dense = build_twins(mlp)
    modifier = dist.get_world_size() - 1

    def edit(twin):
        torch.manual_seed(5)
        nn.init.orthogonal_(twin[0].weight)
        twin[0].bias.data = torch.randn_like(twin[0].bias)
        twin[2].weight.detach().numpy()[0] = twin[2].weight.sum().item()
        return twin(torch.ones(5))

    with shardtensor.gathered(model, modifier_rank=modifier):
        if dist.get_rank() == modifier:
            with shardtensor.gathered([model[0].weight, None, dense[0].weight]):
                output = edit(model)
            assert_same_bits(output, edit(dense))
        else:
            edit(dense)
    assert_same_state(model, dense)


@on_every_device(2)
def test_without_a_modifier_equal_writes_are_kept_and_others_are_an_error():
    model, dense = build_twins(mlp)
    with shardtensor.gathered(model.parameters()):
        model[0].weight.data.add_(1)
    dense[0].weight.data.add_(1)
    with (
        pytest.raises(shardtensor.DivergenceError, match="modifier_rank"),
        shardtensor.gathered(model),
    ):
        model[2].weight.data.zero_()
        if dist.get_rank() == 0:
            model[0].weight.data[-1].zero_()
    assert_same_state(model, dense)


@on_every_device(2)
def test_an_inner_block_can_name_a_modifier():
    model, _ = build_twins(mlp)
    with shardtensor.gathered(model):
        with shardtensor.gathered(model[0].bias, modifier_rank=1):
            model[0].bias.data.fill_(dist.get_rank())
        assert model[0].bias.tolist() == [1] * 7
    assert whole(model[0].bias).tolist() == [1] * 7


@on_every_device(2)
def test_a_modifier_may_draw_inside_a_constructor():
    def build():
        first = nn.Linear(5, 5)
        with shardtensor.gathered(first.weight, modifier_rank=0):
            if dist.get_rank() == 0 or type(first.weight) is nn.Parameter:
                nn.init.normal_(first.weight)
        return nn.Sequential(first, nn.Linear(5, 5))

    assert_same_state(*build_twins(build))


@on_every_device(2)
def test_gathered_survives_an_exception_and_checks_its_arguments():
    model, dense = build_twins(mlp)
    with pytest.raises(KeyError), shardtensor.gathered(model):
        raise KeyError
    with shardtensor.trace() as record, shardtensor.gathered(model, enabled=False):
        assert not record.events
    for arguments in ((model, 2), ("weight",)):
        with pytest.raises(shardtensor.UsageError), shardtensor.gathered(*arguments):
            pass
    assert_same_state(model, dense)
