"""Gathered memory that outlasts its call: within a budget, and not on an autograd context."""

import pytest
import torch
import torch.distributed as dist
from loops import mean_square, step_and_clear, train_twins
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from twins import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    linears,
    no_gather,
    wrapped_twins,
)

import shardtensor
from shardtensor.training.unit import UNIT

UNIT_BYTES = 64 * 64 * 4


def blocks(kind=nn.Linear, count=6):
    return linears(count, 64, kind, bias=False)


def loss_of(model, rank):
    return mean_square(model, rank, width=64)


def units_gathered(run):
    with shardtensor.trace() as record:
        run()
    return sorted(event.name[0] for event in record.events if event.kind == "gather")


def kept_bytes(model):
    held = (vars(block)[UNIT].memory.gathered for block in model)
    buffers = (buffer for gathered in held if gathered for buffer in gathered.buffers.values())
    return sum(buffer.nbytes for buffer in buffers)


@on_every_device(2)
def test_units_travel_once_between_steps_however_many_batches_there_are():
    model, dense = wrapped_twins(blocks, keep_gathered="1GiB")
    optimizers = [torch.optim.SGD(twin.parameters(), 0.1) for twin in (model, dense)]
    for _ in range(3):
        assert units_gathered(lambda: backward_twins(model, dense, loss_of)) == list("012345")
        with no_gather():
            for _ in range(10):
                backward_twins(model, dense, loss_of)
        assert_same_gradients(model, dense)
        step_and_clear(*optimizers)


OPTIMIZERS = {
    "fused": lambda parameters: torch.optim.AdamW(parameters, 0.01, eps=1e-3, fused=True),
    "foreach": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, foreach=True),
    "owners": lambda parameters: shardtensor.WholeTensorOptimizer(parameters, torch.optim.SGD),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@on_ranks(2)
def test_an_optimizers_step_is_not_taken_for_a_write_to_kept_memory(kind):
    def build():  # too large to be packed
        return nn.Sequential(nn.Linear(64, 640), nn.Linear(640, 64))

    model, dense = wrapped_twins(build, keep_gathered="1GiB")
    optimizers = [OPTIMIZERS[kind](twin.parameters()) for twin in (model, dense)]
    train_twins(model, dense, optimizers, 4, loss_of)
    assert_same_state(model, dense, assert_close)


@on_ranks(2)
def test_a_small_budget_keeps_frozen_units_and_is_never_exceeded():
    model, _ = build_twins(blocks)
    model[1].requires_grad_(False)
    shardtensor.wrap(model, keep_gathered=2.5 * UNIT_BYTES)
    with torch.no_grad():
        loss_of(model, 0)
        assert units_gathered(lambda: loss_of(model, 0)) == list("0234")
        assert kept_bytes(model) == 2 * UNIT_BYTES
        for _ in range(2):
            model.double()(batch(0, width=64).double())
            assert kept_bytes(model) == 2 * UNIT_BYTES


WRITES = {
    "data": lambda m: m[2].weight.data.mul_(2),
    "a row": lambda m: m[2].weight.data[-1].zero_(),
    "assignment": lambda m: setattr(m[2].weight, "data", m[3].weight.data * 2),
    "state": lambda m: m.load_state_dict({"2.weight": torch.eye(64)}, strict=False),
    "new parameter": lambda m: setattr(m[2], "weight", nn.Parameter(m[1].weight.data + 1)),
}


@on_ranks(2)
def test_every_write_drops_what_it_outdates(tmp_path):
    model, dense = build_twins(blocks)
    shardtensor.save(shardtensor.wrap(model, keep_gathered="1MB"), tmp_path)
    first = loss_of(model, 0)
    for write in WRITES.values():
        write(model), write(dense)
        assert len(units_gathered(lambda: assert_close(loss_of(model, 0), loss_of(dense, 0)))) == 1
    with shardtensor.gathered(model[0], modifier_rank=0):
        model[0].weight.data.mul_(3), dense[0].weight.data.mul_(3)
    assert_close(loss_of(model, 0), loss_of(dense, 0))
    own = model[4].weight.detach().to_local()
    for _ in range(2):
        own.mul_(2), dense[4].weight.data.mul_(2)
        assert_close(loss_of(model, 0), loss_of(dense, 0))
    shardtensor.load(model, tmp_path)
    assert_close(loss_of(model, 0), first)


@on_ranks(2)
def test_a_write_through_a_dtensor_that_shares_the_memory_is_seen():
    model, dense = build_twins(blocks)
    dtensor = distribute_tensor(
        dense[1].weight.detach().clone(), model[1].weight.device_mesh, [Shard(0)]
    )
    model[1].weight.data = shardtensor.ShardedTensor.from_dtensor(dtensor)
    shardtensor.wrap(model, keep_gathered="1MB")
    for _ in range(2):
        assert_close(loss_of(model, 0), loss_of(dense, 0))
        dtensor.mul_(2), dense[1].weight.data.mul_(2)


@on_ranks(2)
def test_a_write_through_a_flat_buffer_outdates_the_kept_cast():
    model = nn.Linear(4, 4, bias=False)
    model.flat = torch.ones(20)
    model.weight.data = model.flat[:16].view(4, 4)
    shardtensor.wrap(model, precision=MixedPrecisionPolicy(torch.bfloat16), keep_gathered="1MB")
    with torch.no_grad():
        for value in (2, 3):
            model.flat.fill_(value)
            assert model(torch.ones(4)).tolist() == [4 * value] * 4


@on_ranks(2)
def test_a_rank_that_has_kept_units_from_a_lone_forward_stays_in_step():
    model, dense = wrapped_twins(blocks, keep_gathered="1MB")
    if dist.get_rank() == 0:
        with torch.no_grad():
            assert_close(loss_of(model, 0), loss_of(dense, 0))
    backward_twins(model, dense, loss_of)
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("size", [-1, "much", True, None, float("nan")])
def test_a_budget_that_is_no_size_is_refused(size):
    with pytest.raises(shardtensor.UsageError, match="keep_gathered"):
        shardtensor.wrap(blocks(), keep_gathered=size)


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, views):
        ctx.kept = {"both": (x, weight)}
        views.append(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.kept["both"]
        return gradient @ weight.t(), x.t() @ gradient, None


class Keeping(nn.Linear):
    def forward(self, x):
        return Multiply.apply(x, self.weight.t(), vars(self).setdefault("views", [])).tanh()


@pytest.mark.parametrize("is_frozen", [True, False])
@on_every_device(2)
def test_a_view_on_a_context_has_no_memory_until_backward(is_frozen):
    model, dense = (m.requires_grad_(not is_frozen) for m in build_twins(lambda: blocks(Keeping)))
    shardtensor.wrap(model)
    inputs = [batch(0, width=64).requires_grad_() for _ in range(2)]
    losses = [twin(x).square().sum() for twin, x in zip((model, dense), inputs, strict=True)]
    views = [block.views[0] for block in model]
    assert [view.untyped_storage().nbytes() for view in views] == [0] * 6
    assert_close(views[1] + 1, dense[1].weight.t() + 1)
    with pytest.raises(shardtensor.UnsupportedError, match=r"1\.weight"):
        views[1].data_ptr()
    for loss, x in zip(losses, inputs, strict=True):
        (loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()).backward()
    assert_close(inputs[0].grad, inputs[1].grad)
    assert_same_gradients(model, dense)
    assert [view.untyped_storage().nbytes() for view in views] == [0] * 6


class Sneaking(nn.Linear):
    is_writing = False

    def forward(self, x):
        if self.is_writing:
            dist.all_reduce(self.weight.view(-1))  # which autograd does not count
        return super().forward(x)


@on_ranks(2)
def test_an_uncounted_write_to_a_kept_unit_raises_when_the_shards_are_next_read():
    model = shardtensor.wrap(build_twins(lambda: blocks(Sneaking))[0], keep_gathered="1MB")
    with torch.no_grad():
        for is_writing in (False, False, True, False):
            model[1].is_writing = is_writing
            loss_of(model, 0)
    model[0].weight.sum()
    with pytest.raises(shardtensor.UnsupportedError, match=r"1\.weight without torch counting"):
        model[1].weight.sum()


@on_ranks(2)
def test_a_lone_forward_stays_within_the_budget():
    model, _ = build_twins(lambda: linears(2, 256))
    shardtensor.wrap(model, keep_gathered="1MB")
    model(batch(0, width=256)).sum().backward()
    (buffer,) = vars(model[0])[UNIT].memory.gathered.buffers.values()
    outdated, buffer = StorageWeakRef(buffer.untyped_storage()), None
    torch.optim.SGD(model.parameters(), 0.1).step()
    if dist.get_rank() == 0:
        with torch.no_grad():
            model(batch(0, width=256))
        assert outdated.expired()
    build_twins(blocks)


class ByAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight, ctx.address = weight, weight.data_ptr()
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        assert ctx.weight.data_ptr() == ctx.address
        return gradient @ ctx.weight.t(), None


class Addressing(nn.Linear):
    def forward(self, x):
        return ByAddress.apply(x, self.weight.t())


@on_ranks(2)
def test_memory_whose_address_a_context_has_stays_where_it_is():
    model, dense = (twin.requires_grad_(False) for twin in build_twins(lambda: blocks(Addressing)))
    x = batch(0, width=64).requires_grad_()
    assert_close(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (shardtensor.wrap(model), dense)))
