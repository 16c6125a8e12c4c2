"""What is computed from deferred contents costs work in proportion to what was recorded."""

import sys
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from twins import assert_same_bits, assert_same_state, build_twins

from shardtensor.deferred import evaluate, writes
from shardtensor.deferred.writes import TARGET, Contents, View
from shardtensor.layout import Window, view_in

aten, CPU, SIDE = torch.ops.aten, torch.device("cpu"), 24
ALL = Window.row_major((SIDE, SIDE), torch.float32)
TURNED = Window((SIDE, SIDE), (1, SIDE), 0, torch.float32)
BLANK = Contents(ALL.numel, torch.float32, CPU)
SMALL_BLOCKS = {"BLOCK": 100, "STEP": 10, "ROWS_BYTES": 4 * 150}


def rows(start, stop):
    return ALL.select((slice(start, stop), slice(0, SIDE)))


def mean(first, second, window=ALL):
    return writes.Elementwise(window, aten.lerp.Scalar, (first, second, 0.5), {})


# Each takes contents with their dense twin, and returns the next pair.


def roll(x, dense):
    moved = BLANK.after(writes.Copy(rows(0, SIDE - 1), View(x, rows(1, SIDE))))
    return moved.after(writes.Copy(rows(SIDE - 1, SIDE), View(x, rows(0, 1)))), dense.roll(-1, 0)


def turn(x, dense):
    return BLANK.after(writes.Copy(ALL, View(x, TURNED))), dense.t().contiguous()


def smooth(x, dense, move=roll):
    moved, twin = move(x, dense)
    return BLANK.after(mean(View(x, ALL), View(moved, ALL))), dense.lerp(twin, 0.5)


def symmetrize(x, dense):
    return smooth(x, dense, turn)


def shift(x, dense):
    head = rows(0, SIDE - 1)
    twin = torch.cat([dense[:-1].lerp(dense[1:], 0.5), dense[-1:]])
    return x.after(mean(View(x, head), View(x, rows(1, SIDE)), head)), twin


def add_in_place(x, dense):
    moved, twin = roll(x, dense)
    write = writes.Elementwise(ALL, aten.lerp_.Scalar, (TARGET, View(moved, ALL), 0.5), {})
    return x.after(write), dense.lerp(twin, 0.5)


def copy_while_writing(x, dense, parts=None):
    """Each part of `x` is written to and then copied, so the copy reads a moment for each."""
    copy, twin, dense = BLANK.after(writes.Fill(ALL, 1.0)), torch.ones_like(dense), dense.clone()
    for part in parts or (rows(0, 5), rows(5, 6), rows(9, SIDE)):
        x = x.after(writes.Elementwise(part, aten.neg_.default, (TARGET,), {}))
        copy = copy.after(writes.Copy(part, View(x, part)))
        view_in(part, twin.view(-1)).copy_(view_in(part, dense.view(-1)).neg_())
    return copy, twin


def branch(x, dense):
    """Two later moments of `x`, as of a tensor and its deep copy. One reads `x` itself too."""
    one = x.after(writes.Fill(rows(0, 3), 2.0)).after(writes.Copy(rows(2, 6), View(x, rows(0, 4))))
    other, twins = x.after(writes.Fill(rows(4, 9), 3.0)), (dense.clone(), dense.clone())
    twins[0][:3], twins[0][2:6], twins[1][4:9] = 2, dense[:4], 3
    return BLANK.after(mean(View(one, ALL), View(other, ALL))), torch.lerp(*twins, 0.5)


STEPS = [roll, turn, smooth, symmetrize, shift, add_in_place, copy_while_writing, branch]


def chain(steps):
    dense = torch.arange(float(ALL.numel)).view(ALL.shape) % 17
    pair = BLANK.after(writes.Copy(ALL, dense)), dense
    for step in steps:
        pair = step(*pair)
    return pair


def calls_of(function, most):
    count = 0

    def tick(frame, event, argument):
        nonlocal count
        count += event == "call"
        assert count < most

    sys.setprofile(tick)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), max_size=8), st.integers(0, 575), st.integers(0, 576))
def test_any_range_of_any_chain_has_the_dense_values(steps, start, length):
    contents, dense = chain(steps)
    want = dense.view(-1)[start : start + length]
    with mock.patch.multiple(evaluate, **SMALL_BLOCKS):
        assert_same_bits(evaluate.fill_range(contents, torch.empty(len(want)), start), want)


@pytest.mark.parametrize("step", STEPS)
def test_twice_the_rounds_cost_about_twice_the_work(step):
    few, many = (chain([step] * rounds)[0] for rounds in (24, 48))
    with mock.patch.multiple(evaluate, **SMALL_BLOCKS):
        cost = calls_of(lambda: evaluate.whole(few), most=600_000)
        calls_of(lambda: evaluate.whole(many), most=2.5 * cost)


@pytest.mark.parametrize("step", [turn, add_in_place])
def test_a_long_chain_needs_no_deep_stack_and_little_memory(step):
    contents, dense = chain([step] * 2000)
    add, most = evaluate._Held.add, 0

    def counted(held, *arguments):
        nonlocal most
        most = max(most, len(held._ranges))
        return add(held, *arguments)

    with mock.patch.object(evaluate._Held, "add", counted):
        assert_same_bits(evaluate.whole(contents), dense.view(-1))
    assert most <= 2


@pytest.mark.parametrize("whole", [ALL, TURNED], ids=["rows", "columns"])
def test_a_loop_that_writes_and_copies_holds_each_table_once(whole):
    lines = [whole.select((slice(at, at + 1), slice(0, SIDE))) for at in range(SIDE)]
    contents, dense = copy_while_writing(*chain([]), lines)
    with mock.patch.object(evaluate, "_empty", wraps=evaluate._empty) as empty:
        assert_same_bits(evaluate.whole(contents), dense.view(-1))
    assert sum(call.args[1] for call in empty.call_args_list) <= 3 * ALL.numel


def test_a_transposed_copy_does_not_hold_its_source():
    contents, dense = chain([smooth, turn])
    with (
        mock.patch.multiple(evaluate, **SMALL_BLOCKS),
        mock.patch.object(evaluate, "_empty", wraps=evaluate._empty) as empty,
    ):
        assert_same_bits(evaluate.fill_range(contents, torch.empty(200), 0), dense.view(-1)[:200])
    assert max(call.args[1] for call in empty.call_args_list) < ALL.numel / 2


@pytest.mark.parametrize("lazy", [False, True])
@on_ranks(2)
def test_a_constructor_may_loop_over_a_large_tensor(lazy):
    def build():
        smoothed, rolled = torch.randn(256, 256), torch.randn(256, 256)
        for _ in range(40):
            smoothed = (smoothed + torch.cat([smoothed[1:], smoothed[:1]])) / 2
        for _ in range(600):
            rolled = torch.cat([rolled[1:], rolled[:1]])
        return nn.ParameterList([smoothed, rolled])

    assert_same_state(*build_twins(build, lazy=lazy))
