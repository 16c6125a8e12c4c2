"""An optimizer's state is sharded before it reaches the device, however it comes about."""

import copy
import pickle

import pytest
import torch
from loops import train_twins
from ranks import on_accelerators
from twins import assert_close, assert_same_state, backward_twins, batch, linears, no_gather

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.construct.deferral import deferring

WIDTH = 520


def build():
    torch.manual_seed(0)
    return linears(24, WIDTH)


def loss_on(device):
    return lambda model, rank: model(batch(rank, 0, WIDTH).to(device)).square().sum()


def growth(memory, action):
    """Of the device's peak, as a share of one model."""
    before = memory.memory_allocated()
    memory.reset_peak_memory_stats()
    action()
    return (memory.max_memory_allocated() - before) / (24 * 4 * WIDTH * WIDTH)


@pytest.mark.parametrize("order", ["wrap make load", "make wrap load", "make load wrap"])
@on_accelerators(2)
def test_loaded_state(order, device):
    dense = build()
    dense(batch(0, 0, WIDTH)).sum().backward()
    (theirs := torch.optim.Adam(dense.parameters(), eps=1e-3)).step()
    weights, state, made = dense.state_dict(), copy.deepcopy(theirs.state_dict()), []
    with deferring():
        (model := build().to(device)).load_state_dict(weights)
    actions = {
        "wrap": lambda: shardtensor.wrap(model),
        "make": lambda: made.append(torch.optim.Adam(model.parameters())),
        "load": lambda: made[0].load_state_dict(copy.deepcopy(state)),
    }
    memory = torch.get_device_module(device)
    assert growth(memory, lambda: [actions[name]() for name in order.split()]) < 1.8
    dense.to(device).zero_grad()
    theirs.load_state_dict(state)
    train_twins(model, dense, (made[0], theirs), 1, loss_on(device))
    assert_same_state(model, dense, assert_close)


class FromShapes(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters, means = self.param_groups[0]["params"], []
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["mean"] = torch.ones(parameter.shape, device=parameter.device)
            means.append(state["mean"])
        for mean, parameter in zip(means, parameters, strict=True):
            parameter.sub_(mean.lerp_(parameter.grad, 0.5), alpha=0.01)


@on_accelerators(2)
def test_state_that_is_made_from_a_shape(device):
    models = shardtensor.wrap(build().to(device)), build().to(device)
    ours, theirs = (FromShapes(model.parameters()) for model in models)
    backward_twins(*models, loss_on(device))
    assert growth(torch.get_device_module(device), ours.step) < 0.7
    theirs.step()
    with no_gather():
        ours.step(), theirs.step()
    assert all(isinstance(state["mean"], ShardedTensor) for state in ours.state.values())
    assert_same_state(*models, assert_close)
    assert pickle.loads(pickle.dumps(ours.state.default_factory)) is dict


@on_accelerators(2)
def test_a_pinned_tensor_stays_sharded(device):
    weight = shardtensor.shard(dense := torch.randn(6, 5)).to(device)
    with no_gather():
        pinned = weight.cpu().pin_memory(), torch.empty_like(weight, device="cpu", pin_memory=True)
        pinned[1].copy_(weight, non_blocking=True)
    for tensor in pinned:
        assert tensor.is_pinned() and tensor.to_local().is_pinned() and not weight.cpu().is_pinned()
        assert tensor.pin_memory() is tensor
        assert_close(tensor, dense)
