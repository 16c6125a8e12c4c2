"""Ranks that take their own paths through a wrapped model, and what a step costs them."""

import contextlib
import os
from datetime import timedelta

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import sgd_step, step_and_clear
from ranks import on_every_device
from torch import nn
from torch.distributed.nn.functional import all_reduce
from twins import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    meetings,
    wrapped_twins,
)

import shardtensor


class Routed(nn.Module):
    def __init__(self, count=4):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(5, 5) for _ in range(count))
        self.head = nn.Linear(5, 1)

    def forward(self, x, path=None, between=None):
        for number in range(len(self.blocks)) if path is None else path:
            x = self.blocks[number](x).tanh()
            x = between(number, x) if between else x
        return self.head(x).square().mean()


def routed_twins(count=4, **options):
    return wrapped_twins(lambda: Routed(count), **options)


def along(*paths):
    return lambda model, rank: model(batch(rank), paths[rank])


@on_every_device(3)
def test_ranks_skip_repeat_and_reorder_units():
    model, dense = routed_twins()
    fired = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda p: fired.append((p, p.grad.clone())))
    for paths in ([[0, 1], [1], []], [[2, 0], [0, 2, 2], [1, 0]], [[], [], [1]]):
        for twin in (model, dense):
            twin.zero_grad()
        fired.clear()
        backward_twins(model, dense, along(*paths))
        assert_same_gradients(model, dense)
        assert model.blocks[3].weight.grad is None
        assert len(fired) == sum(p.grad is not None for p in dense.parameters())
        for parameter, seen in fired:
            assert torch.equal(parameter.grad, seen)


@on_every_device(2)
def test_optimizers_step_in_hooks_on_ranks_that_did_not_use_the_parameter():
    model, dense = routed_twins()

    def step(parameter):
        parameter.data.sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for parameter in (*model.parameters(), *dense.parameters()):
        parameter.register_post_accumulate_grad_hook(step)
    for _ in range(3):
        backward_twins(model, dense, along([0, 1, 0], [2]))
    assert_same_state(model, dense, assert_close)


@on_every_device(2)
def test_a_hook_on_the_accumulator_finds_the_mean():
    model, dense = routed_twins()
    node = torch.autograd.graph.get_gradient_edge(model.blocks[1].weight).node
    seen = []
    node.register_hook(lambda *_: seen.append(model.blocks[1].weight.grad.clone()))
    backward_twins(model, dense, along(None, None))
    assert_same_gradients(model, dense)
    assert_close(seen[0], dense.blocks[1].weight.grad)


@pytest.mark.parametrize("count", [2, 12])
@on_every_device(2)
def test_a_steady_step_meets_five_times(count):
    model, _ = routed_twins(count)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(3):
        before = meetings()
        model(batch(dist.get_rank())).backward()
        step_and_clear(optimizer)
    assert meetings() - before == 5  # twice for each pass, and once before the optimizer writes


@on_every_device(2)
def test_the_list_learns_another_order_and_drops_what_nobody_uses():
    model, _ = routed_twins()
    for _ in range(20):
        before = meetings()
        with shardtensor.trace() as record:
            model(batch(0), [2, 0, 2]).backward()
    assert meetings() - before == 4
    assert {event.name.rpartition(".")[0] for event in record.events if event.kind == "gather"} == {
        "blocks.0",
        "blocks.2",
        "head",
    }


@on_every_device(2)
def test_a_module_between_the_root_and_its_units_runs_as_one_pass():
    model, dense = build_twins(lambda: nn.Sequential(Routed(), nn.Linear(1, 1)))
    shardtensor.wrap(model)
    for _ in range(4):
        before = meetings()
        backward_twins(model[0], dense[0], along([0, 1, 3], [2, 3]))
    assert meetings() - before == 6  # after each pass, the ranks also compare their paths
    assert_same_gradients(model, dense)


@on_every_device(2)
def test_the_models_own_collectives_work_in_a_unit_that_all_ranks_run():
    def run(model):
        model.blocks[3].register_forward_hook(lambda _, args, output: all_reduce(output))
        for step in range(3):
            path = [0, 1, 2, 3] if (step + dist.get_rank()) % 2 else [3]
            model(batch(0) + dist.get_rank(), path).backward()

    model, dense = routed_twins()
    run(model)
    run(dense)
    for parameter in dense.parameters():
        dist.all_reduce(parameter.grad.div_(2))
    assert_same_gradients(model, dense)


def stall_in_a_collective():
    model, _ = routed_twins()
    os.environ["SHARDTENSOR_TIMEOUT"] = "2"
    if dist.get_rank() == 1:
        with contextlib.suppress(RuntimeError):
            model(
                batch(0),
                [0],
                lambda _, x: dist.barrier(async_op=True).wait(timedelta(seconds=4)) and x,
            )
        return None
    with pytest.raises(shardtensor.RankTimeoutError, match=r"(?s)own collectives.*units="):
        model(batch(0))
    return "stalled"


@pytest.mark.filterwarnings("ignore:module forward hook with ``always_call=True`` raised")
def test_a_stall_in_the_models_own_collective_names_the_remedy():
    assert ranks.run_doomed(2, stall_in_a_collective)[0] == ("ok", "stalled")


@on_every_device(2)
def test_a_sum_of_a_parameter_inside_forward_meets_ranks_on_other_paths():
    model, dense = routed_twins()
    other, plain = build_twins(lambda: nn.Linear(5, 5))
    for _ in range(3):
        for twin, extra, ranks_ in ((model, other, [dist.get_rank()]), (dense, plain, [0, 1])):
            for rank in ranks_:
                between = lambda n, x, extra=extra: extra(x) if n == 2 else x  # noqa: E731
                (twin(batch(rank), [rank, 2, 3], between) / len(ranks_)).backward()
    assert_same_gradients(model, dense)
    assert_same_gradients(other, plain)


@on_every_device(2)
def test_disagreements_are_caught_before_a_result_reaches_the_user():
    (model, dense), (other, _), rank = routed_twins(), routed_twins(), dist.get_rank()
    with pytest.raises(shardtensor.MismatchError, match=r"(?s)rank 0.*step.*rank 1.*forward"):
        model(batch(0)).backward()
        model(batch(0)) if rank else torch.optim.SGD(model.parameters(), 0).step()
    model.zero_grad()
    with pytest.raises(shardtensor.MismatchError, match=r"(?s)finish forward.*gather.*head\.bias"):
        model(batch(0), [0], lambda _, x: x + other.head.bias.full_tensor() if rank else x)
    other.blocks[1].bias.requires_grad_(bool(rank))
    with pytest.raises(shardtensor.MismatchError, match=r"blocks\.1"):
        other(batch(0)).backward()
    other.blocks[2].weight.data.add_(rank)
    with pytest.raises(shardtensor.DivergenceError, match=r"(?s)blocks\.2\.weight.*test_schedule"):
        other(batch(0), [[0], [2]][rank])
    backward_twins(model, dense, along(None, None))
    assert_same_gradients(model, dense)


@on_every_device(2)
def test_a_part_that_was_sent_after_a_write_does_not_mix_with_older_ones():
    model, _ = routed_twins()
    weight = model.blocks[3].weight

    def write(number, x):
        if number == 3 * dist.get_rank():  # rank 0 skips the unit, and writes before it is sent
            (model.blocks[3].weight if number else weight).data.zero_()
        return x

    with pytest.raises(shardtensor.DivergenceError, match=r"blocks\.3"):
        model(batch(0), [3 * dist.get_rank()], write)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("where", ["forward", "backward"])
@on_every_device(2)
def test_the_step_after_an_exception_is_right(error, where):
    def fail(*_):
        raise error

    def between(number, x):
        if number == 1:
            fail() if where == "forward" else x.register_hook(fail)
        return x

    model, dense = routed_twins()
    for _ in range(2):
        with pytest.raises(error):
            model(batch(0), None, between).backward()
        assert_same_state(model, dense, assert_close)
        if where == "backward":
            with pytest.raises(shardtensor.UnsupportedError, match="zero_grad"):
                model.blocks[3].weight.grad.sum()
        for twin in (model, dense):
            twin.zero_grad()
        backward_twins(model, dense, along(None, None))
        assert_same_gradients(model, dense)
        sgd_step(model, dense, lr=0.1, clears=False)


@on_every_device(2)
def test_a_backward_that_fails_on_one_rank_raises_on_the_other():
    def fail(_):
        raise ValueError

    model, dense = routed_twins()
    rank = dist.get_rank()
    with pytest.raises(ValueError if rank else shardtensor.MismatchError):
        model(
            batch(0), None, lambda n, x: (rank and n == 1 and x.register_hook(fail), x)[1]
        ).backward()
    model.zero_grad()
    backward_twins(model, dense, along(None, None))
    assert_same_gradients(model, dense)
