"""Training follows a dense twin that sees every rank's batch, wrapped or not."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from loops import mean_square, sgd_step, step_and_clear, train_twins
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint
from twins import (
    Project,
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    linears,
    mlp,
    twins,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor

OPTIMIZERS = [
    *(
        (name, {})
        for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam")
    ),
    *((name, {}) for name in ("RAdam", "RMSprop", "Rprop")),
    *((name, {"foreach": True}) for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD")),
    *((name, {"foreach": True}) for name in ("NAdam", "RAdam", "RMSprop", "Rprop")),
    *(
        (name, how)
        for name in ("SGD", "Adam", "AdamW")
        for how in ({}, {"foreach": True}, {"fused": True})
    ),
]


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
@on_every_device(3)
def test_every_optimizer_follows_the_dense_one(name, options):
    model, dense = build_twins(mlp)
    options = {**options, "momentum": 0.9} if name == "SGD" else options
    optimizers = [
        getattr(torch.optim, name)(
            [p for p in m.parameters() if name != "Muon" or p.dim() == 2], lr=0.01, **options
        )
        for m in (model, dense)
    ]
    for step in range(3):
        backward_twins(model, dense, lambda m, rank, step=step: mean_square(m, rank, step))
        gathers = "allow" if name in ("Adafactor", "Muon") else "auto"
        with shardtensor.trace() as record, shardtensor.on_gather(gathers):
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 0)
        assert not record.events or name not in ("SGD", "Adam", "AdamW")
    assert_same_state(model, dense, assert_close, atol=1e-3 if name == "Muon" else 1e-5, rtol=0)
    for state in optimizers[0].state[model[0].weight].values():
        assert isinstance(state, ShardedTensor) == (state.shape == (7, 5))


@both_ways
@on_every_device(2)
def test_lbfgs_with_a_loss_that_all_ranks_share(wrapped):
    model, dense = twins(wrapped)
    for twin in (model, dense):

        def closure(twin=twin):
            twin.zero_grad()
            total = mean_square(twin, 0)
            total.backward()
            return total

        with shardtensor.on_gather("allow"):
            torch.optim.LBFGS(twin.parameters(), max_iter=3).step(closure)
    assert_same_state(model, dense, assert_close, atol=1e-4, rtol=0)


@on_every_device(2)
def test_a_scheduler_that_moves_the_rate_and_the_momentum():
    model, dense = wrapped_twins()
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(torch.optim.AdamW(m.parameters()), 0.1, total_steps=10)
        for m in (model, dense)
    ]
    for _ in range(4):
        backward_twins(model, dense, mean_square)
        for scheduler in schedulers:
            step_and_clear(scheduler.optimizer)
            scheduler.step()
    assert_same_state(model, dense, assert_close, atol=1e-4, rtol=0)


@both_ways
@on_every_device(1, 2)
def test_accumulation_clipping_and_unfreezing(wrapped):
    model, dense = twins(wrapped)
    for is_frozen in (True, False, False):
        for twin in (model, dense):
            twin[2].requires_grad_(not is_frozen)
        backward_twins(model, dense, mean_square)
        assert_same_gradients(model, dense)
    assert_close(*(nn.utils.clip_grad_norm_(twin.parameters(), 0.1) for twin in (model, dense)))
    assert_same_gradients(model, dense)


@both_ways
@on_every_device(2)
def test_all_ranks_skip_a_step_if_one_shard_is_infinite(wrapped):
    model, dense = twins(wrapped)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(mean_square(model, dist.get_rank())).backward()
    model[0].weight.grad[0, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_state(model, dense)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Linear(5, 5), nn.LayerNorm(5)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.reentrant = None

    def body(self, x):
        return x + self.gain * self.norm(Project.apply(self.inner(x).tanh(), self.inner.weight))

    def forward(self, x):
        return (
            self.body(x)
            if self.reentrant is None
            else checkpoint(self.body, x, use_reentrant=self.reentrant)
        )


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(11, 5)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.blocks[2].norm.weight = self.blocks[0].norm.weight
        self.head = nn.Linear(5, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.reentrant = None

    def forward(self, rank, with_head=True):
        x = self.tokens(torch.arange(2 + rank) + rank)
        for block in self.blocks:
            x = (
                block(x)
                if self.reentrant is None
                else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return self.head(x) if with_head else x


def penalised(model, rank):
    x = batch(rank).requires_grad_()
    (slope,) = torch.autograd.grad(model.blocks[1](x).square().sum(), x, create_graph=True)
    return slope.square().mean()


LOSSES = {
    "plain": lambda m, rank: m(rank).square().mean(),
    "head outside forward": lambda m, rank: (m(rank, False) @ m.head.weight.t()).square().mean(),
    "submodules": lambda m, rank: m.blocks[1].inner(m.blocks[0](batch(rank))).square().mean(),
    "two forwards": lambda m, rank: m(rank).square().mean() * m(rank + 1).mean(),
    "weight decay": lambda m, rank: m(rank).mean() + sum(p.square().sum() for p in m.parameters()),
    "output written to": lambda m, rank: m(rank).mul_(2).square().mean(),
    "gradient penalty": penalised,
}


@pytest.mark.parametrize("name", LOSSES)
@both_ways
@on_every_device(2)
def test_ways_to_use_a_model(wrapped, name):
    model, dense = twins(wrapped, Net)
    for _ in range(2):  # the second pass prefetches
        backward_twins(model, dense, LOSSES[name])
        assert_same_gradients(model, dense, atol=1e-4, rtol=1e-4)
    assert isinstance(model.blocks[0].inner.weight, ShardedTensor)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
@both_ways
@on_every_device(2)
def test_activation_checkpointing(wrapped, where, reentrant):
    model, dense = twins(wrapped, Net)
    for module in [model] if where == "around" else model.blocks:
        module.reentrant = reentrant
    for _ in range(2):
        backward_twins(model, dense, LOSSES["plain"])
    assert_same_gradients(model, dense, atol=1e-4, rtol=1e-4)
    assert isinstance(model.blocks[0].inner.weight, ShardedTensor)


@both_ways
@on_every_device(2)
def test_autograd_grad_through_checkpoints(wrapped):
    model, dense = twins(wrapped, Net)
    model.reentrant = False
    got, want = (
        torch.autograd.grad(m(0).square().mean(), list(m.blocks.parameters()))
        for m in (model, dense)
    )
    for pair in zip(got, want, strict=True):
        assert_close(*pair, atol=1e-4, rtol=1e-4)
    assert model.blocks[0].gain.grad is None


@both_ways
@on_every_device(2)
def test_gradients_of_gradients(wrapped):
    def penalty(model, rank):
        slopes = torch.autograd.grad(
            mean_square(model, rank), list(model.parameters()), create_graph=True
        )
        return sum(slope.square().sum() for slope in slopes)

    model, dense = twins(wrapped)
    backward_twins(model, dense, penalty)
    assert_same_gradients(model, dense)


@pytest.mark.filterwarnings("ignore:Using backward")
@both_ways
@on_every_device(2)
def test_a_mean_gradient_can_be_differentiated(wrapped):
    model, dense = twins(wrapped)
    for twin, ranks in ((model, [dist.get_rank()]), (dense, [0, 1])):
        (sum(mean_square(twin, rank) for rank in ranks) / len(ranks)).backward(create_graph=True)
        total = sum(parameter.grad.square().sum() for parameter in twin.parameters())
        twin.zero_grad()
        total.backward()
    assert_same_gradients(model, dense)


@both_ways
@on_every_device(2)
def test_no_sync_sends_gradients_once(wrapped):
    model, dense = twins(wrapped)
    for _ in range(2):
        with shardtensor.trace() as record:
            for step in range(3):
                with shardtensor.no_sync(model) if step < 2 else contextlib.nullcontext():
                    backward_twins(
                        model, dense, lambda m, rank, step=step: mean_square(m, rank, step)
                    )
            assert_same_gradients(model, dense)
        assert sum(event.kind == "reduce" for event in record.events) == 6


@both_ways
@on_every_device(2)
def test_gradients_that_were_held_back_can_be_dropped(wrapped):
    model, dense = twins(wrapped)
    for sets_to_none in (True, False):
        with shardtensor.no_sync(model):
            backward_twins(model, dense, mean_square)
        model.zero_grad(sets_to_none)
        dense.zero_grad(sets_to_none)
        backward_twins(model, dense, mean_square)
        assert_same_gradients(model, dense)


@both_ways
@on_every_device(2)
def test_a_deep_copy_is_a_moving_average(wrapped):
    model, dense = twins(wrapped)
    outputs = []
    for twin in (model, dense):
        average = torch.optim.swa_utils.AveragedModel(
            twin, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        )
        for _ in range(3):
            twin[0].weight.data.add_(0.1)
            average.update_parameters(twin)
        outputs.append(copy.deepcopy(average)(batch(0)))
    assert_close(*outputs)


@both_ways
@on_every_device(2)
def test_forwards_inside_gathered_need_no_other_rank(wrapped):
    model, dense = twins(wrapped, Net)
    with shardtensor.gathered(model), shardtensor.trace() as record, torch.no_grad():
        for _ in range(3 * dist.get_rank()):
            assert_close(model(1), dense(1))
    assert not record.events


@both_ways
@on_every_device(2)
def test_gathered_weights_are_not_kept_for_backward(wrapped):
    model, _ = twins(wrapped, lambda: linears(3))
    total = model(batch(0).requires_grad_()).sum()
    with shardtensor.trace() as record:
        total.backward()
    assert {e.name for e in record.events if e.kind == "gather"} >= {
        "0.weight",
        "1.weight",
        "2.weight",
    }


@both_ways
@on_every_device(2)
def test_a_write_between_forward_and_backward_raises_as_in_torch(wrapped):
    model, _ = twins(wrapped)
    total = mean_square(model, 0)
    with torch.no_grad():
        model[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()
    del total
    if not model[0].bias.is_cpu:
        model.state_dict()  # waits for the device's thread, which has yet to leave the unit
    assert isinstance(model[2].weight, ShardedTensor)


@pytest.mark.parametrize(
    "placements", [[Replicate(), Shard(0)], [Shard(0), Replicate()], [Replicate()] * 2], ids=str
)
@both_ways
@on_every_device(4)
def test_replicated_and_two_dimensional_meshes(wrapped, placements):
    model, dense = twins(wrapped, Net, mesh=init_device_mesh("cpu", (2, 2)), placements=placements)
    for _ in range(2):
        backward_twins(model, dense, LOSSES["plain"])
        sgd_step(model, dense, lr=0.001, clears=False)
    assert_same_state(model, dense, assert_close)


@both_ways
@on_every_device(2)
def test_autocast(wrapped):
    model, dense = twins(wrapped)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model(batch(0)), dense(batch(0)))
        backward_twins(model, dense, mean_square)
    assert_same_gradients(model, dense, atol=1e-2, rtol=1e-2)


@on_every_device(2)
def test_a_plain_parameter_is_refused_until_it_is_adopted():
    model, dense = build_twins(mlp)
    dense.append(nn.Linear(3, 2))
    model.append(copy.deepcopy(dense[-1]))
    model[-1].weight.data.add_(dist.get_rank())
    for _ in range(2):
        with pytest.raises(
            shardtensor.UnsupportedError, match=r"5\.weight is a plain.*shard.*ignored"
        ):
            model(batch(0))
    with torch.no_grad():
        model(batch(0))
    backward_twins(shardtensor.wrap(model), dense, mean_square)
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("as_views", [False, True])
@on_every_device(2)
def test_ddp_around_a_sharded_model_is_right(as_views):
    model, dense = build_twins(mlp)
    replicated = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=as_views)
    optimizers = [torch.optim.Adam(twin.parameters()) for twin in (model, dense)]
    with shardtensor.on_gather("allow" if as_views else "auto"):  # DDP's buckets are whole
        train_twins(replicated, dense, optimizers, 3)
    assert_same_state(model, dense, assert_close)


@on_every_device(2)
def test_function_transforms_work_unwrapped_and_are_refused_wrapped():
    model, dense = build_twins(mlp)
    for transform in (torch.vmap, torch.func.jacrev):
        assert_close(transform(model)(batch(0)), transform(dense)(batch(0)))
    with pytest.raises(shardtensor.UnsupportedError, match="unwrap"):
        torch.vmap(shardtensor.wrap(model))(batch(0))


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@both_ways
@on_ranks(2)
def test_compiling_the_whole_model(wrapped):
    model, dense = twins(wrapped)
    torch.compiler.reset()
    for _ in range(2):
        backward_twins(torch.compile(model, backend="aot_eager"), dense, mean_square)
    assert_same_gradients(model, dense)


@both_ways
@on_every_device(2)
def test_replicas_that_drift_apart_are_found_in_backward(wrapped):
    model, _ = twins(wrapped, placements=[Replicate()])
    mean_square(model, 0).backward()
    torch.optim.SGD(model.parameters(), lr=dist.get_rank()).step()
    with pytest.raises(shardtensor.DivergenceError):
        mean_square(model, 0).backward()


@both_ways
@on_every_device(2)
def test_a_gradient_that_is_held_back_does_not_follow_the_tensor_that_it_came_as(wrapped):
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(torch.zeros(5))

        def forward(self):
            return self.shift + 1  # whose backward passes the very gradient on

    model, slope = twins(wrapped, Shift)[0], torch.ones(5)
    with shardtensor.no_sync(model):
        model().backward(slope)
    model().backward(slope.mul_(10))
    assert model.shift.grad.tolist() == [11] * 5


@on_ranks(2)
def test_a_foreach_write_between_forward_and_backward_is_noticed():
    model = shardtensor.wrap(build_twins(mlp)[0])
    loss = model(batch(0)).sum()
    with torch.no_grad():
        torch._foreach_mul_(list(model.parameters()), 2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
