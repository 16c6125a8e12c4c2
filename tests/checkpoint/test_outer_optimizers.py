"""Optimizers around another one, in the forms that Lookahead has in libraries and scripts."""

import copy

import pytest
import torch
from loops import train_steps
from ranks import on_every_device
from torch import nn
from twins import assert_close, assert_same_state, mlp

import shardtensor
from shardtensor import ShardedTensor


class Bare(torch.optim.Optimizer):
    """It does not call `Optimizer.__init__`, and has no state dict of its own."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.steps = {}, 0

    def slow(self, parameter):
        return self.state.setdefault(parameter, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.slow(parameter).setdefault("slow", parameter.detach().clone())
        self.inner.step()
        if self.count() % 2 == 0:
            for parameter in self.param_groups[0]["params"]:
                parameter.copy_(self.slow(parameter)["slow"].lerp_(parameter, 0.5))

    def count(self):
        self.steps += 1
        return self.steps

    def zero_grad(self):
        self.inner.zero_grad()


class Delegating(Bare):
    """It keeps all of its state in the inner one's."""

    def slow(self, parameter):
        return self.inner.state[parameter]

    def count(self):
        self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
        return self.param_groups[0]["count"]

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


class Nesting(Delegating):
    slow = Bare.slow

    def state_dict(self):
        slow = {(0, at): self.state[p] for at, p in enumerate(self.param_groups[0]["params"])}
        return {"slow": slow, "fast": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["fast"])
        self.state = {
            p: state["slow"][0, at] for at, p in enumerate(self.param_groups[0]["params"])
        }


def start(kind, around):
    torch.manual_seed(0)
    model = around(mlp())
    return model, kind(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))


@pytest.mark.parametrize("kind", [Bare, Delegating, Nesting])
@on_every_device(2)
def test_it_trains_saves_and_resumes_as_under_ddp(kind, tmp_path):
    train_steps(*(reference := start(kind, nn.parallel.DistributedDataParallel)), range(6))
    model, optimizer = start(kind, shardtensor.DistributedDataParallel)
    train_steps(model, optimizer, range(3))
    shardtensor.save(model, tmp_path, optimizer=optimizer)
    model, optimizer = start(kind, shardtensor.DistributedDataParallel)
    shardtensor.load(model, tmp_path, optimizer=optimizer)
    assert isinstance(optimizer.slow(model.module[0].weight)["slow"], ShardedTensor)
    train_steps(model, optimizer, range(3, 6))
    assert_same_state(model, reference[0], assert_close)


@pytest.mark.parametrize("is_nested", [False, True])
@on_every_device(2)
def test_whole_state_is_sharded_whenever_it_is_loaded(is_nested):
    kind = Nesting if is_nested else lambda inner: inner
    train_steps(*(reference := start(kind, nn.parallel.DistributedDataParallel)), range(2))
    model, optimizer = start(kind, shardtensor.DistributedDataParallel)
    for _ in range(2):  # before the first forward, and after it
        optimizer.load_state_dict(copy.deepcopy(reference[1].state_dict()))
        train_steps(model, optimizer, [2])
        tensors = [tensor for state in optimizer.state.values() for tensor in state.values()]
        assert {type(tensor) for tensor in tensors} == {ShardedTensor}
