"""A lazy constructor may work on parts that only some ranks own, and still fill any twin."""

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from twins import assert_same_state, build_twins

import shardtensor

ROWS = 6

# Each takes two weights and a row of each.
STEPS = {
    "strided": lambda a, b, i, j: a[i, ::2].copy_(b[j, ::2] * 2),
    "corner": lambda a, b, i, j: a[:2, :3].copy_(b[:2, :3] * 2),
    "element": lambda a, b, i, j: a[i, 0].copy_(b[j, 1] * 2),
    "by_element": lambda a, b, i, j: a[i].mul_(b[j, 0]),
    "scaled_row": lambda a, b, i, j: a[i].copy_(b[j] * b[j, 0]),
    "mixed_rows": lambda a, b, i, j: a[i].copy_(a[i] * 0.5 + b[j] * 0.25),
    "read_first": lambda a, b, i, j: (b.tolist(), a[i].copy_(b[j] * 2)),
    "compare": lambda a, b, i, j: torch.equal(a[i], b[j]),
    "column": lambda a, b, i, j: a[:, i].copy_(b[:, j] + 1),
    "clone": lambda a, b, i, j: a[i].copy_(b[j].clone()),
    "cast": lambda a, b, i, j: a[i].copy_(b[j].half()),
    "mask": lambda a, b, i, j: a[i].masked_fill_(b[j] > 0.5, 3),
    "draw": lambda a, b, i, j: a[i].normal_(),
    "truncated": lambda a, b, i, j: nn.init.trunc_normal_(a[i]),
}


def fill_a_twin(programs):
    def build():
        weights = nn.ParameterList(torch.rand(ROWS, 8) for _ in range(3))
        for name, target, source, i, j in program:
            STEPS[name](weights[target].data, weights[source].data, i, j)
        return weights

    for program in programs:
        source, dense = build_twins(build, lazy=True)
        filled = [None] * dist.get_world_size()
        dist.all_gather_object(filled, [weight.is_materialized for weight in source])
        assert filled == filled[:1] * len(filled), program
        twin = nn.ParameterList(torch.empty_like(weight, device="meta") for weight in dense)
        assert_same_state(shardtensor.materialize(source, into=twin), dense)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_one_ranks_rows(name):
    pairs = (0, 0), (1, 0), (-1, 0), (-1, -1)
    ranks.run(3, fill_a_twin, [[(name, 0, 1, *rows)] for rows in pairs])


weight, row = st.integers(0, 2), st.integers(0, ROWS - 1)
step = st.tuples(st.sampled_from(list(STEPS)), weight, weight, row, row)


@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=settings().max_examples * 2)
@given(program=st.lists(step.filter(lambda step: step[1] != step[2]), max_size=5))
def test_random_constructors(size, program):
    ranks.run(size, fill_a_twin, [program])
