"""A rank that makes or changes a tensor alone has its own, and what all do stays sharded."""

import copy
import os
import time
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import output_sum, train_steps
from ranks import on_accelerators, on_every_device, on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_same_bits,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    mlp,
    no_gather,
    tensor_twins,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.comm import rounds, trace
from shardtensor.comm.channel import channel_of


def is_sharded(tensor):
    tensor.to_local()
    return isinstance(tensor, ShardedTensor) and tensor._store.private is None


def train(model, optimizer=None):
    train_steps(model, optimizer or torch.optim.SGD(model.parameters(), 0.1), [0], output_sum)


@on_every_device(2)
def test_a_moving_average_adds_no_round_and_gathers_nothing():
    model, _ = build_twins(mlp)
    weights, channel = list(shardtensor.wrap(model).parameters()), channel_of(range(2))
    averages, counts = [weight.detach().clone() for weight in weights], []
    for updates in (False, False, True, True):
        before = channel.rounds.finished
        with no_gather(), torch.no_grad():
            for average, weight in zip(averages, weights, strict=True) if updates else ():
                average.sub_(0.1 * (average - weight.clamp_(-1, 1)))
        train(model)
        counts.append(channel.rounds.finished - before)
    assert counts[1] == counts[2] == counts[3] and all(map(is_sharded, averages))


@on_every_device(2)
def test_results_with_gradients_on_or_a_tensor_for_a_number_stay_sharded():
    results = []
    for twin in build_twins(lambda: nn.Linear(5, 5)):
        with no_gather():
            scaled = twin.weight * torch.tensor(0.1)
            results.append(twin.weight.clone().detach().mul_(0.9).add_(scaled))
            results[-1].sum()
    assert is_sharded(results[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("lateness", [0, 0.6])
@on_every_device(2)
def test_a_ranks_own_number_gives_its_own_result_and_a_mean_gradient(lateness):
    model, dense = build_twins(lambda: nn.Linear(5, 5))
    time.sleep(lateness * dist.get_rank())
    own = 1.0 + dist.get_rank()
    assert_same_bits(*(torch.zeros_like(twin.bias).add_(own) for twin in (model, dense)))
    backward_twins(model, dense, lambda m, rank: (batch(rank) @ (m.weight * (1.0 + rank))).sum())
    assert_close(model.weight.grad, dense.weight.grad)


@on_every_device(2)
def test_a_queued_operator_owns_its_operands_and_settings():
    (tensor, dense), (counts, _) = tensor_twins(6, 2), tensor_twins(6, dtype=torch.int32)
    step, want = torch.ones(2), dense + 1
    tensor.add_(step)
    halves, old = counts * 0.5, tensor.detach()
    step.zero_()
    tensor.data = tensor * 0
    torch.set_default_dtype(torch.float64)
    try:
        assert halves.full_tensor().dtype is torch.float32
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(old, want)


@on_ranks(2)
def test_wrong_shapes_and_dtypes_raise_at_once():
    (tensor, dense), (counts, _) = tensor_twins(6, 2), tensor_twins(6, dtype=torch.int32)
    for call in (
        lambda: tensor.add_(torch.ones(3)),
        lambda: counts.mul_(0.5),
        lambda: torch._foreach_mul_([tensor, counts], 0.5),
    ):
        with pytest.raises(RuntimeError, match=r"size|cast"):
            call()
    assert_same_bits(tensor, dense)


@on_ranks(2)
def test_memory_that_the_script_holds_is_written_at_once():
    tensor, _ = tensor_twins(6, 2)
    local = tensor.to_local()
    tensor.fill_(3)
    assert local.tolist() == [[3, 3]] * 3


WRITES = {
    "copy_": lambda m: m[0].weight.data.copy_(torch.ones(7, 5)),
    "tril_": lambda m: m[0].weight.data.tril_(),
    "assign": lambda m: setattr(m[0].weight, "data", torch.ones(7, 5)),
    "another's shards": lambda m: setattr(m[0].weight, "data", m.other),
    "cast": lambda m: m[0].half().float(),
}


@pytest.mark.parametrize("name", WRITES)
@both_ways
@on_ranks(2)
def test_a_weight_that_still_differs_raises_on_all_ranks_and_names_the_line(name, wrapped):
    model, dense = build_twins(mlp)
    for twin in (shardtensor.wrap(model) if wrapped else model, dense):
        twin.other = twin[0].weight.detach() * 2
        if dist.get_rank() == 1:
            WRITES[name](twin)
    with torch.no_grad():
        assert_close(model(batch(0)), dense(batch(0)))
    line = WRITES[name].__code__.co_firstlineno
    with pytest.raises(shardtensor.DivergenceError, match=rf"(?s)0\.weight.*rank 1.*\.py:{line}:"):
        model(batch(0))


@pytest.mark.parametrize("what", ["gradient", "state"])
@on_ranks(2)
def test_a_gradient_or_a_moment_that_differs_stops_the_step(what):
    model, _ = build_twins(mlp)
    train(model, optimizer := torch.optim.Adam(model.parameters()))
    model(batch(0)).sum().backward()
    weight, before = model[0].weight, model[0].weight.full_tensor()
    if dist.get_rank() == 0:
        (weight.grad if what == "gradient" else optimizer.state[weight]["exp_avg"]).neg_()
    with pytest.raises(shardtensor.DivergenceError, match=r"(?s)0\.weight.*neg_\(\)"):
        optimizer.step()
    assert_same_bits(weight, before)


@on_every_device(2)
def test_one_rank_samples_with_its_own_average_and_a_replicated_scalar():
    def build():
        model = mlp()
        model.scale = nn.Parameter(torch.ones(()))
        return model

    twins, samples = build_twins(build), []
    shardtensor.wrap(twins[0])
    for twin in twins if dist.get_rank() == 0 else ():
        kept = copy.deepcopy(twin.state_dict())
        twin.load_state_dict({name: value * 0.5 for name, value in kept.items()})
        with torch.no_grad():
            samples.append(twin(batch(0)) * twin.scale)
        twin.load_state_dict(kept)
    torch.testing.assert_close(samples[:1], samples[1:])
    backward_twins(*twins, lambda m, rank: m(batch(rank)).sum() * m.scale)
    assert all(map(is_sharded, twins[0].parameters()))
    assert_same_state(*twins)


@on_accelerators(2)
def test_one_rank_moves_the_model_away_and_back(device):
    model, dense = build_twins(mlp, device=device)
    shardtensor.wrap(model)
    if dist.get_rank() == 0:
        assert_same_bits(model.cpu()[0].weight, dense[0].weight.cpu())
        model.to(device)
    backward_twins(model, dense, lambda m, rank: m(batch(rank).to(device)).sum())
    assert all(map(is_sharded, model.parameters()))
    assert_close(model[0].weight.grad, dense[0].weight.grad)


@on_ranks(2)
def test_a_frozen_copy_in_the_model_may_differ():
    model, _ = build_twins(lambda: nn.Sequential(mlp()))
    model[0][0].average = copy.deepcopy(model[0][2]).requires_grad_(False)
    shardtensor.wrap(model, units=[model[0][0].average])
    for _ in range(3):
        train(model)
        if dist.get_rank() == 0:
            model[0][0].average.weight.lerp_(model[0][2].weight.data, 0.5)
    assert is_sharded(model[0][0].average.weight) == (dist.get_rank() == 1)
    dist.barrier()


@on_ranks(2)
def test_one_value_of_a_large_operand_is_a_difference():
    weight = shardtensor.shard(torch.zeros(2100, 512))
    values = torch.zeros(weight.shape)
    values[1500, 7] = dist.get_rank()
    with shardtensor.on_gather("allow"):
        assert weight.copy_(values).sum() == dist.get_rank()


@on_ranks(2)
def test_first_values_that_differ_are_noticed_while_any_is_left():
    with pytest.raises(shardtensor.DivergenceError):
        with shardtensor.init():
            module = nn.Module()
            module.weight = nn.Parameter(torch.full((2, 4), 1.0 + dist.get_rank()))
            for _ in range(2):
                module.weight.data[:, :2].zero_()
        module.weight.full_tensor()


@on_accelerators(2)
def test_lists_of_numbers_on_a_device_are_compared(device):
    tensors = [shardtensor.shard(torch.ones(4, device=device)) for _ in range(2)]
    numbers = [torch.tensor(value, device=device) for value in (1.0, 1.0 + dist.get_rank())]
    torch._foreach_mul_(tensors, numbers)
    with pytest.raises(shardtensor.DivergenceError, match=r"\[1\.0, 2\.0\]"):
        tensors[0].full_tensor()


@on_every_device(2)
def test_noise_is_each_ranks_own_under_the_ddp_class_and_sharded_with_one_seed():
    for seed in (dist.get_rank(), 7):
        noises = []
        for kind in shardtensor.DistributedDataParallel, nn.parallel.DistributedDataParallel:
            weight = kind(mlp()).module[0].weight
            torch.manual_seed(seed)
            noises.append(torch.randn_like(weight.data))
        assert_same_bits(*noises)
        assert is_sharded(noises[0]) == (seed == 7)


def differ_and_then_agree():
    model, _ = wrapped_twins()
    own, channel = model[0].weight.detach() * dist.get_rank(), channel_of(range(2))
    copies = channel.queue.copies
    with mock.patch.object(
        copies, "shard_equal_copies", wraps=copies.shard_equal_copies
    ) as shard_equal_copies:
        for _ in range(30):
            train(model)
    assert not is_sharded(own) and 1 < shard_equal_copies.call_count < 10
    own.fill_(2)
    for _ in range(60):
        train(model)
    assert is_sharded(own) and own.full_tensor().unique().tolist() == [2]


def test_copies_that_have_become_equal_are_sharded_again_and_others_rarely_compared():
    ranks.run_afresh(2, differ_and_then_agree)


@on_ranks(2)
def test_aliases_keep_their_meaning_when_one_rank_assigns_equal_values():
    twins, seen = build_twins(mlp), []
    for twin in twins:
        old = new = twin[0].weight.data
        if dist.get_rank() == 0:
            twin[0].weight.data = new = old.clone()
        twin(batch(0)).sum().backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
        seen.append([old.tolist(), new.tolist()])
    torch.testing.assert_close(*seen)
    assert is_sharded(twins[0][0].weight)


@on_ranks(2)
def test_the_sender_of_a_broadcast_only_reads():
    model, dense = build_twins(mlp)
    for weight, want in zip(model.parameters(), dense.parameters(), strict=True):
        dist.broadcast(got := weight.data if dist.get_rank() == 0 else torch.empty(weight.shape), 0)
        assert dist.get_rank() == 0 or torch.equal(got, want)
    train(model)


@on_ranks(2)
def test_an_optimizers_hooks_and_closure_may_log_on_one_rank():
    model, dense = build_twins(mlp)
    seen = []

    def log(optimizer, *_):
        if dist.get_rank() == 0:
            seen.append((optimizer.param_groups[0]["params"][0].data * 2).sum().item())

    for twin in (model, dense):
        optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        optimizer.register_step_pre_hook(log), optimizer.register_step_post_hook(log)
        optimizer.step(lambda t=twin, o=optimizer: (t(batch(0)).sum().backward(), log(o)))
    torch.testing.assert_close(seen[:3], seen[3:], atol=1e-5, rtol=0)
    assert_same_state(model, dense, assert_close)


def wait_for_a_slow_rank():
    """Little goes alone when patience ends, and comes back. For more, the ranks wait."""
    rounds.IMPATIENT_AFTER = 0.1
    small, large = (shardtensor.shard(torch.ones(rows, 1024)) for rows in (4, 2048))
    for tensor in (small, large):
        time.sleep(1.5 * (dist.get_rank() == 2))
        assert tensor.mul_(2)[0, 0] == 2
        assert is_sharded(tensor) == (tensor is large)
        shardtensor.shard(torch.ones(1))
    assert is_sharded(small)
    os.environ["SHARDTENSOR_TIMEOUT"] = "1"
    if dist.get_rank() == 0:
        with pytest.raises(shardtensor.RankTimeoutError, match=r"barrier\(\)"):
            large.mul_(2).sum()
    time.sleep(3 * bool(dist.get_rank()))


def test_a_slow_rank_never_makes_the_others_hold_much():
    ranks.run_afresh(3, wait_for_a_slow_rank)


@on_ranks(2)
def test_a_rank_is_told_once_of_large_copies():
    tensor = shardtensor.shard(torch.ones(2048, 1024))
    trace._has_told_of_copies = False
    if dist.get_rank() == 0:
        with pytest.warns(shardtensor.GatherWarning, match="whole") as caught:
            assert [(tensor * factor).max() for factor in (2, 3)] == [2, 3]
        assert len(caught) == 1
    dist.barrier()


@both_ways
@on_every_device(2)
def test_each_rank_trains_beside_its_own_frozen_weight(wrapped):
    """As after merging an adapter and taking it out again, which rounds."""
    (model, dense), rank = build_twins(mlp), dist.get_rank()
    for twin in (shardtensor.wrap(model) if wrapped else model, dense):
        twin[2].requires_grad_(False)
        if rank == 0:
            twin[2].weight.mul_(1.5), twin[2].bias.add_(1)
    for _ in range(3):
        losses = [twin(batch(rank)).sum() for twin in (model, dense)]
        assert_close(*losses)
        for twin, loss in zip((model, dense), losses, strict=True):
            twin.zero_grad()
            loss.backward()
        dist.all_reduce(dense[0].weight.grad)
        assert_close(model[0].weight.grad, dense[0].weight.grad / 2)


@both_ways
@on_ranks(2)
def test_one_rank_calls_its_own_copy_or_a_frozen_model_with_gradients_on(wrapped):
    model, dense = build_twins(mlp)
    frozen = copy.deepcopy(shardtensor.wrap(model) if wrapped else model).requires_grad_(False)
    if dist.get_rank() == 0:
        for other in (copy.deepcopy(model), frozen)[: 1 + wrapped]:
            assert_close(other(batch(0)), dense(batch(0)))
    dist.barrier()


@on_ranks(2)
def test_a_forked_process_saves_one_ranks_copy(tmp_path):
    model, dense = build_twins(mlp)
    if dist.get_rank() == 0:
        snapshot = copy.deepcopy(model.state_dict())
        if not (child := os.fork()):
            try:
                torch.save(snapshot, tmp_path / "saved.pt")
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        torch.testing.assert_close(torch.load(tmp_path / "saved.pt"), dense.state_dict())
    dist.barrier()


@on_ranks(2)
def test_wrapping_weights_that_the_ranks_have_drawn_apart_raises():
    model, _ = build_twins(mlp)
    model[0].bias.data[-2:] = batch(dist.get_rank())[0, :2]
    with pytest.raises(shardtensor.DivergenceError, match=r"(?s)0\.bias.*same seed"):
        shardtensor.wrap(model)


@on_ranks(2)
def test_copies_that_the_ranks_have_made_in_other_orders_are_sharded_by_their_values():
    model, _ = build_twins(mlp)
    order = (1.0, 2.0)[:: 1 - 2 * dist.get_rank()]
    scaled = {factor: model[0].bias.data * factor for factor in order}
    train(model)
    assert all(map(is_sharded, scaled.values()))
    assert_same_bits(scaled[2.0], scaled[1.0] * 2)
