"""Kernels that reuse memory, other threads and other streams change nothing of training."""

import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from loops import mean_square, output_sum, sgd_step
from ranks import on_accelerators, on_every_device, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import (
    Adjoint,
    assert_close,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
)

import shardtensor
from shardtensor.training.autograd import link

both_sizes = pytest.mark.parametrize("size", [5, link.LARGEST_ALWAYS_COPIED + 1])


class Overwriting(torch.autograd.Function):
    """As Liger's RMSNorm does, backward writes its result over its incoming gradient."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        gradient.data.mul_(2)
        return gradient


class InWorkspace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, workspace, alias):
        ctx.x, ctx.workspace, ctx.alias = x, workspace, alias
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return None, ctx.alias(ctx.workspace.copy_(gradient * ctx.x)), None, None


def in_workspace(alias):
    def run(model, x):
        uses = ((x, model.first), (x.sin(), model.second))
        return sum(InWorkspace.apply(*use, model.workspace, alias) for use in uses)

    return run


KERNELS = {
    "overwrites": lambda model, x: Overwriting.apply(x * model.first) + model.second,
    "workspace": in_workspace(lambda memory: memory),
    "view of a workspace": in_workspace(lambda memory: memory[:]),
    "alias of a workspace": in_workspace(torch.detach),
}


class TwoWeights(nn.Module):
    def __init__(self, size, run):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(size)) for _ in range(2))
        self.run, self.workspace = run, torch.zeros(size)

    def forward(self, x):
        return self.run(self, x).square().sum()


@both_sizes
@pytest.mark.parametrize("name", KERNELS)
@on_every_device(2)
def test_a_gradient_is_taken_before_a_kernel_reuses_its_memory(name, size):
    model, dense = build_twins(lambda: TwoWeights(size, KERNELS[name]))
    if name != "overwrites":  # torch itself would keep an alias of the workspace as `.grad`
        dense.run = in_workspace(torch.clone)
    ddp, x = nn.parallel.DistributedDataParallel(dense), batch(dist.get_rank(), width=size)[0]
    for net in (shardtensor.wrap(model), ddp) * 2:
        net(x).backward()
    assert_same_gradients(model, dense)


@on_ranks(2)
def test_a_large_gradient_that_nobody_else_has_is_not_copied():
    model, seen, real = build_twins(lambda: nn.Linear(256, 256))[0], [], link._copy_if_shared

    def spy(gradient, counts):
        seen.append((result := real(gradient, counts)) is gradient)
        return result

    with mock.patch.object(link, "_copy_if_shared", spy):
        shardtensor.wrap(model)(batch(0, width=256)).sum().backward()
    assert seen == [True]


class Pausing(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(), nn.Linear(3, 3)

    def forward(self, x, pause=bool):
        pause()
        return self.head(self.body(x))


@on_ranks(2)
def test_a_thread_that_evaluates_has_weights_of_its_own():
    model, dense = build_twins(Pausing)
    is_inside, may_go_on, seen = threading.Event(), threading.Event(), []

    def pause():
        seen.append(model.head.weight.clone())
        is_inside.set()
        may_go_on.wait(60)

    def step():
        backward_twins(model, dense, mean_square)
        for twin in (model, dense):
            for parameter in twin.parameters():
                parameter.data.sub_(parameter.grad)
            twin.zero_grad()

    shardtensor.wrap(model)
    step()
    model(batch(0))
    thread = threading.Thread(target=torch.no_grad()(model), args=(batch(0), pause))
    if dist.get_rank() == 0:
        thread.start()
        assert is_inside.wait(60)
        assert_close(seen[0], dense.head.weight)
    dist.barrier()
    step(), step()
    may_go_on.set()
    if dist.get_rank() == 0:
        thread.join()
    dist.barrier()
    assert_same_state(model, dense, assert_close)
    assert type(model.head._parameters) is dict


@on_ranks(2)
def test_another_thread_leaves_the_checks_of_kept_units_alone():
    model = shardtensor.wrap(build_twins(mlp)[0], keep_gathered="1MB")
    with torch.no_grad():
        model(batch(0)), model(batch(0))
    checks = model[0].weight._store.write_checks
    (thread := threading.Thread(target=torch.no_grad()(model), args=(batch(0),))).start()
    thread.join()
    dist.barrier()
    assert checks and model[0].weight._store.write_checks is checks


@on_ranks(2)
def test_a_write_in_another_threads_forward_is_refused():
    model, dense = build_twins(Pausing)
    shardtensor.wrap(model)(batch(0))
    errors = []

    def evaluate():
        with torch.no_grad(), pytest.raises(shardtensor.UnsupportedError, match=r"head\.bias"):
            model(batch(0), lambda: model.head.bias.zero_())
        errors.append(None)

    (thread := threading.Thread(target=evaluate)).start()
    thread.join()
    dist.barrier()
    assert errors
    assert_same_bits(model.head.bias, dense.head.bias)


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(), mlp()

    def forward(self, x, side):
        main = torch.accelerator.current_stream(x.device)
        side.wait_stream(main)
        x.record_stream(side)
        with side:
            first = self.first(x)
        second = self.second(x)
        main.wait_stream(side)
        first.record_stream(main)
        return (first * second).mean()


@pytest.mark.parametrize("kept", [0, "1MB"])
@on_accelerators(2)
def test_two_towers_on_two_streams(device, kept):
    """The simulated accelerator fails a test in which streams race."""
    model, dense = build_twins(Towers, device=device)
    shardtensor.wrap(model, keep_gathered=kept)
    side = torch.Stream(torch.device(device))
    for _ in range(3):
        for _ in range(2):
            backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device), side))
        sgd_step(model, dense, lr=0.5)
    assert_same_state(model, dense, assert_close)


@pytest.mark.parametrize("recomputes", [False, True])
@on_ranks(2)
def test_a_weights_hook_runs_when_a_custom_function_differentiates_what_it_has_saved(recomputes):
    class Solver(nn.Sequential):
        def solve(self, x):
            return Adjoint.apply(self[0], x, *self[0].parameters())

        def forward(self, x):
            return checkpoint(self.solve, x, use_reentrant=False) if recomputes else self.solve(x)

    model, dense = build_twins(lambda: nn.Sequential(*(Solver(nn.Linear(5, 5)) for _ in "ab")))
    shardtensor.wrap(model)
    for _ in range(3):
        backward_twins(model, dense, output_sum)
        assert_same_gradients(model, dense)
        for twin in (model, dense):
            twin[0][0].bias.register_hook(lambda gradient: gradient * 2)


@on_ranks(2)
def test_no_sync_leaves_the_old_gradient_of_a_frozen_weight_sharded():
    model = shardtensor.wrap(mlp())
    output_sum(model, dist.get_rank()).backward()
    frozen = model[0].weight.requires_grad_(False)
    with shardtensor.no_sync(model):
        output_sum(model, dist.get_rank()).backward()
    output_sum(model, dist.get_rank()).backward()
    assert frozen.grad.to_local().numel() < frozen.numel()
    assert model.double()[0].weight.grad.dtype == torch.float64
