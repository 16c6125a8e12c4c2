"""Autograd finds the weights however it is driven, and a unit is whole only while it is needed."""

import contextlib
import cProfile
import gc
import pstats
import random

import pytest
import torch
import torch.distributed as dist
from loops import mean_square, output_sum, sgd_step, step_and_clear
from ranks import on_every_device, on_ranks
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.checkpoint import (
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)
from twins import (
    Adjoint,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    linears,
    no_gather,
    twins,
    whole,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.training.unit import UNIT, State


class Does(nn.Module):
    def __init__(self, action, count=2):
        super().__init__()
        self.action, self.stem = action, nn.Linear(5, 5)
        self.blocks = linears(count)

    def forward(self, *args):
        return self.action(self, *args)


def train(model, dense, loss):
    for _ in range(3):
        backward_twins(model, dense, loss)
        assert_same_gradients(model, dense)
        sgd_step(model, dense, lr=0.3)
    assert all(isinstance(parameter, ShardedTensor) for parameter in model.parameters())


@both_ways
@on_every_device(2)
def test_forces_from_an_energy(wrapped):
    def forces(model, x):
        energy = model.blocks(model.stem(x).tanh()).sin().sum()
        return -torch.autograd.grad(energy, x, create_graph=True)[0]

    model, dense = twins(wrapped, lambda: Does(forces))
    train(model, dense, lambda m, rank: (m(batch(rank).requires_grad_()) - 1).square().mean())


def recurrent(model, x, looks=None):
    x = model.stem(x).tanh()
    return torch.autograd.grad(x.sum(), looks(model.stem.weight))[0] if looks else x


ASKS = {
    "with outputs": lambda m, x: torch.autograd.grad(m(x), m.stem.weight, x)[0],
    "unused": lambda m, x: torch.autograd.grad(m(x), m.blocks[0].bias, x, materialize_grads=True)[
        0
    ],
    "in a second call": lambda m, x: m(m(x), lambda w: w),
    "after a use outside": lambda m, x: m(x @ m.stem.weight.square(), lambda w: w),
    "in another module": lambda m, x: Does(lambda _, y, w: torch.autograd.grad(y.sum(), w)[0])(
        m(x), m.stem.weight
    ),
    "by its edge": lambda m, x: m(m(x), torch.autograd.graph.get_gradient_edge),
    "by backward": lambda m, x: m(x).sum().backward(inputs=[m.stem.weight]) or m.stem.weight.grad,
}


@pytest.mark.parametrize("name", ASKS)
@both_ways
@on_every_device(2)
def test_autograd_finds_a_weight(wrapped, name):
    model, dense = twins(wrapped, lambda: Does(recurrent))
    assert_close(ASKS[name](model, batch(0)), ASKS[name](dense, batch(0)))
    assert model.stem.bias.grad is None


@pytest.mark.parametrize("part", ["stem", "blocks"])
@both_ways
@on_every_device(2)
def test_an_adjoint_solver_in_two_forwards(wrapped, part):
    def solve(model, x):
        module = getattr(model, part)
        return Adjoint.apply(module, x, *module.parameters())

    model, dense = twins(wrapped, lambda: Does(solve))
    train(model, dense, lambda m, rank: m(m(batch(rank).requires_grad_())).square().mean())


@on_every_device(2)
def test_a_fused_loss_outside_forward():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, weight):
            ctx.slopes = torch.ones(len(hidden), 5) @ weight, torch.zeros_like(weight)
            ctx.slopes[1].add_(hidden.sum(0))
            return (hidden @ weight.t()).sum()

        @staticmethod
        def backward(ctx, scale):
            return tuple(slope * scale for slope in ctx.slopes)

    model, dense = wrapped_twins(lambda: Does(lambda m, x: m.blocks(x).tanh()))
    train(model, dense, lambda m, rank: Fused.apply(m(batch(rank)), m.stem.weight) / 9)


@both_ways
@on_every_device(2)
def test_a_loop_inside_forward_keeps_the_optimizer_sharded(wrapped):
    class Trainer(nn.Module):
        def forward(self, model):
            optimizer = torch.optim.AdamW(model.parameters(), 0.1)
            for _ in range(3):
                model(batch(0)).square().mean().backward()
                with no_gather():
                    step_and_clear(optimizer)
            return optimizer.state[model[0].weight]["exp_avg"]

    model, dense = twins(wrapped)
    got, want = Trainer()(model), Trainer()(dense)
    assert isinstance(got, ShardedTensor)
    assert_close(got, want)
    assert_same_state(model, dense, assert_close)


@on_every_device(2)
def test_a_backward_inside_a_wrapped_forward_is_complete_when_it_returns():
    def loop(model, rank_losses):
        for _ in range(3):
            rank_losses(model).backward()
            model.seen.append([p.grad is None for p in model.parameters()])
            step_and_clear(model.optimizer)

    def loss(model, rank):
        return model.blocks[rank](model.stem(batch(rank))).square().mean()

    model, dense = wrapped_twins(lambda: Does(loop, 3), units=["blocks"])
    for twin in (model, dense):
        twin.optimizer, twin.seen = torch.optim.AdamW(twin.parameters(), 0.1), []
        twin.stem.bias.register_post_accumulate_grad_hook(lambda _, t=twin: t.seen.append("hook"))
    for _ in range(2):
        model(lambda m: loss(m, dist.get_rank()))
        dense(lambda m: (loss(m, 0) + loss(m, 1)) / 2)
    assert model.seen == dense.seen
    assert_same_state(model, dense, assert_close)


@on_every_device(2)
def test_functional_call_with_tensors_that_are_made_from_the_weights():
    def loss(twin, rank):
        scaled = {name: p * 1.5 for name, p in twin.named_parameters()}
        return torch.func.functional_call(twin, scaled, batch(rank)).square().mean()

    train(*wrapped_twins(), loss)


@on_every_device(2)
def test_a_view_that_forward_keeps_follows_the_weight():
    def cached(model, x):
        kept = vars(model).setdefault("kept", model.stem.weight.detach().t())
        return model.blocks(model.stem(x) @ kept)

    train(*wrapped_twins(lambda: Does(cached)), mean_square)


@both_ways
@on_every_device(2)
def test_hooks_on_an_accumulator_and_on_an_unused_weight(wrapped):
    def hooking(model, x):
        model.stem.weight.register_hook(lambda gradient: gradient * 2)
        return model.blocks(x) + model.stem.bias

    model, nodes = twins(wrapped, lambda: Does(hooking))[0], []
    for _ in range(2):
        nodes.append(torch.autograd.graph.get_gradient_edge(model.stem.bias).node)
        with nodes[-1].register_prehook(lambda gradients: (gradients[0] * 0,)):
            model(batch(0)).sum().backward()
    assert model.stem.weight.grad is None and not model.stem.bias.grad.any()


@both_ways
@on_ranks(2)
def test_a_selective_checkpoint_does_not_replay_a_gather(wrapped):
    def loss(twin, rank):
        saves = lambda _, op, *args, **kwargs: not (op.is_view or "tanh" in str(op))  # noqa: E731
        contexts = lambda: create_selective_checkpoint_contexts(saves)  # noqa: E731
        return checkpoint(twin, batch(rank), use_reentrant=False, context_fn=contexts).sum()

    train(*twins(wrapped), loss)


def watch_memory(layers):
    """Returns a function that counts the whole weights of these layers that are allocated."""
    seen, counts = set(), []

    def look(layer, *_):
        seen.add(StorageWeakRef(layer.weight.untyped_storage()))
        counts.append(sum(not memory.expired() for memory in seen))

    for layer in layers:
        layer.register_forward_pre_hook(look)
    return counts


@on_every_device(2)
def test_many_forwards_share_one_copy():
    model, dense = wrapped_twins(lambda: Does(lambda m, x: m.blocks(m.stem(x)).tanh()))
    counts, unit = watch_memory([model.stem]), vars(model)[UNIT]

    def rollout(twin, rank):
        total = sum(twin(batch(rank, step)).sum() for step in range(10))
        assert twin is dense or unit.state is State.GATHERED
        return total / 10

    train(model, dense, rollout)
    assert max(counts) == 1 and unit.state is State.SHARDED


CONTEXTS = {
    "segments": (contextlib.nullcontext, False),
    "reentrant segments": (contextlib.nullcontext, True),
    "offloading": (lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: [t], min), None),
}


@pytest.mark.parametrize("name", CONTEXTS)
@on_every_device(2)
def test_other_saved_tensor_hooks_keep_no_whole_weights(name):
    def run(model, x):
        context, reentrant = CONTEXTS[name]
        with context():
            if reentrant is None:
                return model.blocks(x)
            return checkpoint_sequential(model.blocks, 2, x, use_reentrant=reentrant)

    model, dense = wrapped_twins(lambda: Does(run, 8))
    counts = watch_memory(model.blocks)
    train(model, dense, lambda m, rank: m(batch(rank).requires_grad_()).square().mean())
    assert max(counts) <= 2


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(2)
def test_a_checkpointed_block_is_gathered_once_in_backward(reentrant):
    def run(model, x):
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    model = wrapped_twins(lambda: Does(run))[0]
    for _ in range(2):
        loss = model(batch(0).requires_grad_()).sum()
        with shardtensor.trace() as record:
            loss.backward()
    gathered = [event.name for event in record.events if event.kind == "gather"]
    assert gathered.count("blocks.0.weight") == gathered.count("blocks.1.weight") == 1


@on_every_device(2)
def test_forward_may_assign_its_weights_to_modules():
    def swap(model, x):
        model.borrower.weight = model.stem.weight
        model.stem.weight.retain_grad()
        return model.borrower(model.stem(x))

    model, dense = wrapped_twins(lambda: Does(swap))
    for twin in (model, dense):
        twin.borrower = nn.Linear(5, 5, bias=False).requires_grad_(False)
    train(model, dense, mean_square)
    assert model.borrower.weight is model.stem.weight


@on_every_device(2)
def test_a_saved_parameter_follows_its_data_as_in_torch():
    def binary(model, x):
        bias = model.stem.bias
        original, bias.data = bias.data, bias.data.sign() * (1 + x[0].detach())
        result = model.blocks(x) * bias
        bias.data = original
        return result

    model, dense = wrapped_twins(lambda: Does(binary))
    train(model, dense, mean_square)


@on_ranks(2)
def test_a_unit_that_is_left_whole_raises_at_the_end_of_the_pass():
    model = wrapped_twins(lambda: Does(lambda m, x: m.blocks(x)))[0]
    unit = vars(model.blocks[0])[UNIT]
    model.blocks[0].register_forward_pre_hook(lambda *_: unit.acquire(object(), None) and None)
    with pytest.raises(shardtensor.ShardError, match=r"blocks\.0 still has its whole weights"):
        model(batch(0))


@pytest.mark.parametrize("is_frozen", [False, True])
@on_ranks(2)
def test_autocast_watches_only_operators_on_weights_and_their_views(is_frozen):
    modes, casts = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.mm.default:
                casts.append(StorageWeakRef(args[1].untyped_storage()))
            return op(*args, **(kwargs or {}))

    def run(model, x):
        modes.append(_get_current_dispatch_mode())
        with Watch():
            return x @ model.stem.weight[:3].t()

    model, dense = wrapped_twins(lambda: Does(run).requires_grad_(not is_frozen))
    inputs = [batch(0).requires_grad_() for _ in range(2)]
    with torch.autocast("cpu"):
        outputs = model(inputs[0]), dense(inputs[1])
    assert modes == [None, None] and [cast.expired() for cast in casts] == [True, False]
    for output in outputs:
        output.float().square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)


@both_ways
@on_every_device(2)
def test_no_sync_leaves_each_rank_its_own_gradient_of_that_model_alone(wrapped):
    def path(model, x, is_long):
        return (model.blocks if is_long else model.blocks[0])(model.stem(x)).square().mean()

    (model, dense), (other, other_dense) = (twins(wrapped, lambda: Does(path)) for _ in "ab")
    ddp, other_ddp = (
        DistributedDataParallel(twin, find_unused_parameters=True) for twin in (dense, other_dense)
    )
    x = batch(dist.get_rank())
    for _ in range(2):  # the second time, gradients begin with a mean
        for net, second, no_sync in (
            (model, other, shardtensor.no_sync(model)),
            (ddp, other_ddp, ddp.no_sync()),
        ):
            with no_sync:
                loss = net(x, True) + second(x, True)
            loss.backward()
        assert_close(model.stem.weight.grad, dense.stem.weight.grad)
        assert_same_gradients(other, other_dense)
        assert_close(
            shardtensor.clip_grad_norm_(model.parameters(), 0.1),
            nn.utils.clip_grad_norm_(dense.parameters(), 0.1),
        )
        for net in (model, ddp):
            net(x, False).backward()
        assert_same_gradients(model, dense)


@pytest.mark.parametrize("is_plain", [False, True])
@both_ways
@on_every_device(2)
def test_gradients_stay_the_same_objects_through_no_sync(wrapped, is_plain):
    model, dense = twins(wrapped)
    for p in model.parameters():
        p.grad = torch.zeros(p.shape) if is_plain else torch.zeros_like(p.detach())
    kept = [p.grad for p in model.parameters()]
    with shardtensor.no_sync(model):
        backward_twins(model, dense, lambda m, rank: m(batch(rank, 1)).sum())
    backward_twins(model, dense, output_sum)
    for got, want in zip(kept, dense.parameters(), strict=True):
        assert_close(got, want.grad)


@both_ways
@on_every_device(2)
def test_a_forward_before_the_first_no_sync_has_its_backward_average(wrapped):
    def loss(twin, rank):
        first = twin(batch(rank)).sum()
        with shardtensor.no_sync(twin):
            return first + twin(batch(rank, 1)).sum()

    train(*twins(wrapped), loss)


@on_ranks(2)
def test_zeroed_gradients_are_not_gathered_for_no_sync():
    model = wrapped_twins()[0]
    model(batch(0)).sum().backward()
    model.zero_grad(set_to_none=False)
    with shardtensor.no_sync(model), shardtensor.trace() as record:
        model(batch(0)).sum().backward()
    assert record.events and not any("gradient" in event.name for event in record.events)


@on_every_device(2)
def test_clipping_when_a_ranks_own_parameter_first_has_a_gradient():
    model, rank = build_twins(lambda: nn.Linear(5, 5))[0], dist.get_rank()
    expert = nn.Parameter(torch.ones(5))
    for user in (None, 1, 0):
        model.zero_grad()
        expert.grad = torch.full((5,), 3.0) if rank == user else None
        model(batch(rank)).sum().backward()
        got = shardtensor.clip_grad_norm_([*model.parameters(), expert], 1e9)
        shared = sum(whole(p.grad).square().sum() for p in model.parameters())
        assert_close(got, (shared + 45 * (user is not None)).sqrt())


@on_ranks(2)
def test_a_new_order_of_units_costs_in_proportion_to_them():
    def calls_for_a_unit(count):
        run = lambda m, order: sum(m.blocks[at](batch(0)) for at in order)  # noqa: E731
        model = wrapped_twins(lambda: Does(run, count))[0]
        for seed in range(2):
            with cProfile.Profile() as profile:
                model(random.Random(seed).sample(range(count), count)).sum().backward()
        return pstats.Stats(profile).total_calls / count

    assert calls_for_a_unit(100) < 1.3 * calls_for_a_unit(20)


@on_ranks(2)
def test_one_long_sample_is_soon_forgotten():
    def loop(model, x, count):
        for _ in range(count):
            x = model.blocks[0](x).tanh()
        return x

    def transfers(count):
        with shardtensor.trace() as record:
            model(batch(0), count).sum().backward()
        return len(record.events)

    model, usual = wrapped_twins(lambda: Does(loop))[0], 2 + dist.get_rank()
    before = [transfers(usual) for _ in range(3)][-1]
    transfers(3 if dist.get_rank() else 50)
    assert [transfers(usual) for _ in range(12)][-1] <= before


@both_ways
@on_ranks(2)
def test_steps_leave_no_tensors_behind_without_the_garbage_collector(wrapped):
    model, counts = twins(wrapped)[0], []
    gc.disable()
    try:
        for _ in range(6):
            model(batch(0)).sum().backward()
            counts.append(sum(issubclass(type(o), torch.Tensor) for o in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[-1] <= counts[2]
