"""Hooks, noise, buffers, ignored parameters, clipping and precision mean what they do under DDP."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from loops import mean_square
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from twins import (
    HALF,
    assert_close,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    mlp,
    no_gather,
    twins,
    whole,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor


@both_ways
@on_every_device(2)
def test_autograd_grad_and_tensor_hooks_see_the_ranks_own_gradient(wrapped):
    model, dense = twins(wrapped)
    slopes = []
    for net, weight in (
        (model, model[2].weight),
        (DistributedDataParallel(dense), dense[2].weight),
    ):
        loss = net(batch(dist.get_rank())).sum()
        slopes += torch.autograd.grad(loss, weight, retain_graph=True)
        assert weight.grad is None
        weight.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        loss.backward()
    assert_same_bits(*slopes)
    assert_same_gradients(model, dense)


@both_ways
@on_every_device(2)
def test_ddp_around_a_model_finds_its_gradients(wrapped):
    model, dense = twins(wrapped)
    around = DistributedDataParallel(model)
    for _ in range(3):
        backward_twins(around, dense, mean_square)
    assert_same_gradients(model, dense)


NOISES = {
    "dropout": nn.functional.dropout,
    "gumbel": nn.functional.gumbel_softmax,
    "added": lambda w: w + torch.randn_like(w),
    "without autograd": lambda w: nn.functional.dropout(w.detach()),
}


@pytest.mark.parametrize("name", NOISES)
@on_every_device(2)
def test_noise_is_the_ranks_own_and_an_edit_is_the_first_ranks(name):
    model, dense = build_twins(mlp)
    results = []
    for twin in (model, dense):
        torch.manual_seed(dist.get_rank())
        results.append(NOISES[name](twin[2].weight))
        torch.manual_seed(dist.get_rank() if twin is model else 0)
        with torch.no_grad(), no_gather():
            twin[2].weight.add_(torch.randn_like(twin[2].weight))
    assert_same_bits(*results)
    assert_same_state(model, dense)


@on_every_device(2)
def test_the_names_of_functions_change_nothing():
    class Scaled(nn.Linear):
        def encode(self, x):
            return x @ (self.weight * x.std().item()) + torch.zeros_like(self.bias).add_(x[0])

    def forward(model):
        with torch.no_grad(), no_gather():
            model.weight.copy_(model.weight * 2)

    model, dense = build_twins(lambda: Scaled(5, 5))
    for twin in (model, dense):
        forward(twin)
    backward_twins(model, dense, lambda m, rank: m.encode(batch(rank)).square().mean())
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("broadcasts", [True, False])
@on_every_device(2)
def test_buffers_follow_those_of_ddp(broadcasts):
    model, dense = build_twins(lambda: mlp().append(nn.BatchNorm1d(3)))
    shardtensor.wrap(model, **({} if broadcasts else {"broadcast_buffers": False}))
    ddp = DistributedDataParallel(dense, broadcast_buffers=broadcasts)
    means = []
    for net, no_sync in ((model, lambda: shardtensor.no_sync(model)), (ddp, ddp.no_sync)):
        for step, context in enumerate([no_sync, contextlib.nullcontext, torch.no_grad] * 2):
            with context():
                output = net(batch(dist.get_rank(), step)).square().mean()
                output.requires_grad and output.backward()
            means.append(getattr(net, "module", net)[-1].running_mean.clone())
    torch.testing.assert_close(means[:6], means[6:])
    assert_same_state(model, dense)


@on_every_device(2)
def test_a_buffer_whose_size_differs_by_rank_stays_the_ranks_own():
    model, _ = wrapped_twins()
    rank = dist.get_rank()
    model.register_buffer("cache", torch.full((2 + rank,), 5.0 + rank))
    model.register_buffer("count", torch.tensor(rank))
    model(batch(rank))
    assert (model.cache.tolist(), model.count.item()) == ([5 + rank] * (2 + rank), 0)


@pytest.mark.filterwarnings("error")
@on_every_device(2)
def test_ignored_parameters_stay_the_ranks_own():
    model, dense = build_twins(mlp)
    torch.manual_seed(dist.get_rank())
    expert = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    before = expert[0].weight.detach().clone()
    shardtensor.wrap(model.append(expert), ignored_params=set(expert.parameters()))
    shardtensor.shard(model)
    for _ in range(2):
        model(batch(dist.get_rank())).square().mean().backward()
    assert type(expert[0].weight) is nn.Parameter and torch.equal(expert[0].weight, before)
    for own in (expert[0].weight.grad, expert[1].running_mean):
        first = own.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, own) == (dist.get_rank() == 0)
    with pytest.raises(shardtensor.UsageError, match="ignored_params"):
        shardtensor.wrap(model, ignored_params=dense.parameters())


@pytest.mark.parametrize("order", [1, 2, math.inf])
@on_ranks(4)
def test_clipping_counts_each_parameter_of_every_layout_once(order):
    grid, rank = init_device_mesh("cpu", (2, 2)), dist.get_rank()
    values = [torch.randn(5, 3) for _ in range(11)]
    stage = DeviceMesh("cpu", [1, 3])
    places = [(grid, None), (None, [Replicate()]), (None, None), (stage, None)]
    gradients = [shardtensor.shard(v, *place) for v, place in zip(values, places, strict=False)]
    gradients.append(distribute_tensor(values[4], grid, [Replicate(), Shard(1)]))
    partial = torch.distributed.tensor.DTensor.from_local(
        values[5] / 2, grid, [Partial(), Replicate()]
    )
    gradients += [partial, values[6].clone(), values[7 + rank].clone()]
    parameters = [torch.zeros_like(gradient).requires_grad_() for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    want = torch.linalg.vector_norm(torch.stack(values), order)
    assert_close(shardtensor.clip_grad_norm_(parameters, 0.5, order), want)
    for at, source in ((0, 0), (4, 4), (5, 5), (6, 6), (7, 7 + rank)):
        scaled = gradients[at].full_tensor() if at in (4, 5) else gradients[at]
        assert_close(scaled, values[source] * 0.5 / want)
    with pytest.raises(shardtensor.UsageError, match="norm_type"):
        shardtensor.clip_grad_norm_(parameters, 1, 0)


@on_every_device(4)
def test_clipping_counts_copies_on_other_meshes_once_and_equal_parts_each():
    row = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "parts"))["parts"]
    own = torch.full((4, 3), 1.0 + dist.get_rank() // 2)
    gradients = [
        shardtensor.shard(torch.full((4, 3), 3.0), row),
        *(distribute_tensor(t, row, [Shard(0)]) for t in (torch.full((4, 3), 4.0), own)),
    ]
    parameters = [torch.zeros_like(gradient).requires_grad_() for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    assert shardtensor.clip_grad_norm_(parameters, 1e9, 1) == 12 * (3 + 4 + 1 + 2)


@pytest.mark.parametrize("order", [2, math.inf])
@on_every_device(2)
def test_a_nan_in_one_shard_reaches_every_ranks_norm(order):
    model, _ = wrapped_twins()
    model(batch(0)).sum().backward()
    model[0].weight.grad[-1, 0] = torch.nan
    assert nn.utils.get_total_norm([p.grad for p in model.parameters()], order).isnan()
    assert shardtensor.clip_grad_norm_(model.parameters(), 1, order).isnan()


@both_ways
@on_every_device(2)
def test_float16_gradients_do_not_overflow_and_complex_ones_work(wrapped):
    model, _ = twins(wrapped, lambda: nn.Linear(4, 4, dtype=torch.float16))
    model(torch.full((1, 4), 40000.0).half()).backward(torch.ones(1, 4).half())
    assert whole(model.weight.grad).unique().tolist() == [40000]
    model, dense = twins(wrapped, lambda: nn.Linear(5, 7, dtype=torch.complex64))
    backward_twins(model, dense, lambda m, rank: m(batch(rank) * (1 + 2j)).abs().mean())
    assert_same_gradients(model, dense)


class Stack(nn.Module):
    _keep_in_fp32_modules_strict = ("gate",)
    _keep_in_fp32_modules = ("stem",)

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.blocks = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))

    def encode(self, x):
        return self.stem(x), self.blocks(x), self.gate(x.float()), self.head(x)

    def forward(self, x):
        return self.encode(x)


@pytest.mark.parametrize("inner", ["none", "first", "last"])
@pytest.mark.parametrize("method", ["encode", "__call__"])
@on_every_device(2)
def test_each_policy_applies_where_it_should(method, inner):
    model, dense = build_twins(Stack)
    wraps = [(model, HALF)] + [(model.head, MixedPrecisionPolicy(torch.float64))] * (
        inner != "none"
    )
    for module, policy in reversed(wraps) if inner == "first" else wraps:
        shardtensor.wrap(module, precision=policy)
    outputs = getattr(model, method)(batch(0))
    head = torch.bfloat16 if inner == "none" else torch.float64
    assert [output.dtype for output in outputs] == [*[torch.bfloat16] * 2, torch.float32, head]
    for results in (outputs, dense(batch(0))):
        sum(result.float().square().mean() for result in results).backward()
    assert_same_gradients(model, dense, atol=0.02, rtol=0.05)
    assert isinstance(model.head.weight, ShardedTensor)


@pytest.mark.parametrize(
    ("policy", "is_exact"),
    [
        (HALF, True),
        (MixedPrecisionPolicy(torch.bfloat16), False),
        (MixedPrecisionPolicy(reduce_dtype=torch.bfloat16), False),
    ],
    ids=["in float32", "as computed", "in bfloat16"],
)
@on_every_device(2)
def test_gradients_are_added_up_in_the_policys_reduce_dtype(policy, is_exact):
    model = shardtensor.wrap(build_twins(lambda: nn.Linear(5, 6))[0], precision=policy)
    # Each of the two fits into bfloat16, and their sum does not.
    model(torch.full((5,), [1.0, 2**-10][dist.get_rank()])).sum().backward()
    assert whole(model.weight.grad).unique().tolist() == [0.5 + 2**-11 * is_exact]


@on_every_device(2)
def test_a_gradient_that_is_overwritten_while_its_mean_is_on_its_way_stays_so():
    model, dense = twins(
        True, lambda: nn.Sequential(*(mlp().append(nn.Linear(3, 5)) for _ in "abc"))
    )
    for twin in (model, dense):

        def overwrite(_, last=twin[2][0].weight):
            last.grad.fill_(7)

        twin[1][0].register_forward_hook(lambda _, x, y, f=overwrite: y.register_hook(f) and None)
        twin(batch(0)).sum().backward()
    assert_same_gradients(model, dense)


class Toggling(nn.Module):
    """As with Lightning's `toggle_optimizer`, forward freezes through outside references."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 5), nn.Linear(5, 1)

    def forward(self, x, groups):
        loss = 0
        for group in groups:
            for parameter in group:
                parameter.requires_grad = False
            loss = loss + self.second(self.first(x)).square().mean()
            for parameter in group:
                parameter.requires_grad = True
        return loss + self.second(self.first(x)).mean()


@on_ranks(2)
def test_forward_freezes_and_thaws_through_outside_references():
    model, dense = build_twins(Toggling)
    groups = {m: [list(m.second.parameters()), list(m.first.parameters())] for m in (model, dense)}
    for twin in groups:
        twin.second.requires_grad_(False)
    shardtensor.wrap(model, units=[])
    backward_twins(model, dense, lambda m, rank: m(batch(rank), groups[m]))
    assert_same_gradients(model, dense)
