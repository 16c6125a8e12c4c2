"""Ranks that call a model, or a part of it, different numbers of times. DDP is the reference."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_every_device, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
    no_gather,
    wrapped_twins,
)

import shardtensor


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(mlp(), nn.Linear(3, 3)), nn.Linear(3, 9)

    def forward(self, x):
        return self.body(x)


HEADS = {
    "called": lambda head, x: head(x),
    "by its weight": lambda head, x: x @ head.weight.t(),
    "recomputed": lambda head, x: checkpoint(head, x, use_reentrant=False),
}


@pytest.mark.parametrize("units", [[], ["body"], ["body", "head"]], ids=str)
@pytest.mark.parametrize("name", HEADS)
@on_ranks(3)
def test_a_head_that_each_rank_applies_to_another_number_of_chunks(name, units):
    def loss(twin, rank):
        return sum(HEADS[name](twin.head, row).square().sum() for row in twin(batch(rank)))

    model, dense = wrapped_twins(Headed, units=units)
    for _ in range(2):
        backward_twins(model, dense, loss)
    assert_same_gradients(model, dense, atol=1e-4, rtol=1e-4)


@on_ranks(2)
def test_a_head_in_the_outermost_unit_is_not_gathered_again_for_the_loss():
    model = shardtensor.wrap(build_twins(Headed)[0], units=["body"])
    hidden = model(batch(0))
    with no_gather():
        loss = sum(model.head(row).sum() for row in hidden)
    loss.backward()


@on_ranks(2)
def test_each_call_has_a_gradient_penalty():
    def loss(twin, rank):
        inputs = [batch(rank, step).requires_grad_() for step in range(1 + rank)]
        slopes = (torch.autograd.grad(twin(x).sum(), x, create_graph=True)[0] for x in inputs)
        return sum(slope.square().sum() for slope in slopes)

    model, dense = build_twins(mlp)
    for _ in range(2):
        backward_twins(shardtensor.wrap(model), dense, loss)
        assert_same_gradients(model, dense)


@on_ranks(2)
def test_a_backward_that_averages_one_model_waits_for_all_its_calls():
    (model, dense), held = build_twins(mlp), shardtensor.wrap(build_twins(mlp)[0])
    shardtensor.wrap(model)

    def loss(twin, rank):
        with shardtensor.no_sync(held):
            other = held(batch(rank)).sum() if twin is model else 0
        return other + sum(twin(batch(rank, step)).sum() for step in range(1 + rank))

    backward_twins(model, dense, loss)
    assert_same_gradients(model, dense)


def pair(**options):
    dense = mlp()
    ours = shardtensor.DistributedDataParallel(copy.deepcopy(dense), **options)
    return ours, nn.parallel.DistributedDataParallel(dense)


def accumulate(net, count, step=0):
    for at in range(count):
        with net.no_sync() if at < count - 1 else contextlib.nullcontext():
            net(batch(dist.get_rank(), 10 * step + at)).square().mean().backward()


@pytest.mark.parametrize("whole_gradients", [False, True])
@on_every_device(3)
def test_each_rank_has_its_own_number_of_micro_batches(whole_gradients):
    nets = pair(whole_gradients=whole_gradients)
    for net in nets:
        optimizer = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(4):  # DDP rebuilds its buckets in the forward after its first mean
            accumulate(net, 1 + (step + dist.get_rank()) % 3 * (step > 1), step)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step != 2 or whole_gradients)
    assert_same_state(*nets, assert_close)


@on_ranks(2)
def test_different_numbers_of_steps_are_named():
    net, _ = pair()
    accumulate(net, 1)
    with pytest.raises(shardtensor.MismatchError, match="different numbers of forward calls"):
        accumulate(net, 1) if dist.get_rank() else torch.optim.SGD(net.parameters()).step()


USES = {
    "read": lambda net: net.module[0].weight.grad.sum(),
    "clip": lambda net: shardtensor.clip_grad_norm_(net.parameters(), 1),
    "step": lambda net: torch.optim.SGD(net.parameters()).step(),
}


@pytest.mark.parametrize("name", USES)
@on_every_device(2)
def test_no_sync_of_the_class_keeps_gradients_sharded_and_refuses_their_use(name):
    ours, theirs = pair()
    for net in (ours, theirs):
        with net.no_sync():
            accumulate(net, 1)
    gradient = ours.module[0].weight.grad._store
    assert gradient.whole is None and gradient.own_buffer.numel() <= 20
    with pytest.raises(shardtensor.UnsupportedError, match="whole_gradients=True"):
        USES[name](ours)
    for net in (ours, theirs):
        accumulate(net, 2, 1)
    assert_same_gradients(ours, theirs)


@on_every_device(2)
def test_whole_gradients_are_the_ranks_own():
    nets = pair(whole_gradients=True)
    for net in nets:
        with net.no_sync():
            accumulate(net, 1)
    assert_close(*(net.module[0].weight.grad for net in nets))
