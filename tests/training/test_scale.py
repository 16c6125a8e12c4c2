"""What a rank does, and holds, does not grow with the world. Other ranks are simulated."""

import collections
import random
import sys
import tracemalloc
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils._python_dispatch import TorchDispatchMode
from twins import calls_in, linears, meetings

import shardtensor
from shardtensor import internals
from shardtensor.comm import tree

BLOCKS = 4


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[str(op.overloadpacket)] += 1
        return op(*args, **(kwargs or {}))


def build():
    with shardtensor.init():
        blocks = (nn.Sequential(nn.Linear(2, 16), nn.Linear(16, 2)) for _ in range(BLOCKS))
        return nn.Sequential(*blocks)


def simulate(size, clip):
    dist.destroy_process_group()
    internals.start_fake_process_group(size)
    build()
    model = shardtensor.wrap(build(), precision=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step():
        model(torch.ones(2)).sum().backward()
        (shardtensor if clip == "ours" else nn.utils).clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    weight = shardtensor.shard(torch.ones(size, 2))
    before = meetings()
    figures = {"step": calls_in(step), "meetings": meetings() - before}
    with Operators() as seen:
        model(torch.ones(2)).sum().backward()
        shardtensor.clip_grad_norm_(model.parameters(), 1.0)
    figures["collectives"] = {op: n for op, n in seen.counts.items() if op.startswith("c10d")}
    figures["building"] = calls_in(lambda: shardtensor.wrap(build()))
    figures["recutting"] = calls_in(lambda: nn.Parameter(weight[: size // 2].clone()))
    tracemalloc.start()
    model = shardtensor.wrap(build())
    figures["bytes"] = tracemalloc.get_traced_memory()[1]
    return figures


def simulated(*arguments):
    ((status, figures),) = ranks.run_doomed(1, simulate, *arguments)
    assert status == "ok", figures
    return figures


@pytest.mark.parametrize("clip", ["torch's", "ours"])
def test_a_rank_of_4096_does_what_a_rank_of_8_does(clip):
    small, large = simulated(8, clip), simulated(4096, clip)
    for name, limit in (("step", 1.1), ("building", 1.2), ("recutting", 1.5), ("bytes", 1.2)):
        assert large[name] <= limit * small[name], name
    assert small["meetings"] == large["meetings"] == 6
    assert (
        large["collectives"]
        == small["collectives"]
        == {
            "c10d.allgather_into_tensor_coalesced_": 2 * BLOCKS,
            "c10d.reduce_scatter_tensor_coalesced_": BLOCKS,
            "c10d.allreduce_coalesced_": 1,
        }
    )


def count_calls_beside_fsdp2(implementation):
    dist.destroy_process_group()
    internals.start_fake_process_group(8)
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    import scale

    return [calls_in(scale.make_step(name, implementation)) for name in ("shardtensor", "FSDP2")]


@pytest.mark.parametrize(("implementation", "share"), [("fused", 0.9), ("foreach", 1.0)])
def test_a_steady_step_makes_fewer_python_calls_than_fsdp2s(implementation, share):
    ((status, calls),) = ranks.run_doomed(1, count_calls_beside_fsdp2, implementation)
    assert status == "ok" and calls[0] < share * calls[1], calls


def calls_to_wrap(count):
    with shardtensor.init(lazy=True):
        model = linears(count, 1)
    return calls_in(lambda: shardtensor.wrap(model, units=list(model)))


def test_wrapping_is_linear_in_the_units():
    few, many = (ranks.run(1, calls_to_wrap, count)[0] for count in (50, 400))
    assert many < 9 * few


@pytest.mark.parametrize("size", [*range(1, 14), 100, 4096])
def test_a_meeting_reaches_all_ranks_in_their_order_over_few_hops(size):
    plans = [collections.deque(tree.hops(index, size)) for index in range(size)]
    assert max(map(len, plans)) <= size.bit_length() + 1
    words = (
        [random.Random(index).random() < 0.9 for index in range(size)] if size < 999 else [1] * size
    )
    values = [{word: ((index, index + 1),)} for index, word in enumerate(words)]
    wires, has_sent = collections.defaultdict(collections.deque), [False] * size
    while waiting := [index for index, plan in enumerate(plans) if plan]:
        for index in waiting:
            hop = plans[index][0]
            if hop.sends and not has_sent[index]:
                wires[index, hop.peer].append(values[index])
            has_sent[index] = hop.receives and not wires[hop.peer, index]
            if hop.receives and not has_sent[index]:
                pair = wires[hop.peer, index].popleft(), values[index]
                in_order = pair if hop.peer < index else pair[::-1]
                values[index] = pair[0] if hop.is_result else tree.merge_runs(*in_order)
            if not has_sent[index]:
                plans[index].popleft()
    assert all(value == values[0] for value in values)
    assert [tree.Tally(values[0])[index] for index in range(size)] == words
    assert size < 999 or values[0] == {1: ((0, size),)}


@pytest.mark.parametrize("size", [*range(1, 14), 100, 4096])
def test_the_first_rank_collects_from_all_in_their_order_over_few_hops(size):
    def collect(index):
        up, down = tree.hops_to_first(index, size), tree.hops_from_first(index, size)
        assert len(up) <= size.bit_length()
        assert [(h.peer, h.sends) for h in down] == [(h.peer, h.receives) for h in reversed(up)]
        children = [hop.peer for hop in up if hop.receives]
        assert all(tree.hops_to_first(child, size)[-1].peer == index for child in children)
        return [index, *(rank for child in children for rank in collect(child))]

    assert collect(0) == list(range(size))
