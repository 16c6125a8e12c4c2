"""Each fast rule gives the dense value, and gathers nothing."""

import copy
import io
import itertools
import pickle
import re
from pathlib import Path

import operator_table
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_same_bits,
    assert_same_state,
    build_twins,
    mlp,
    no_gather,
    tensor_twins,
    whole,
)

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.tensor.operands import overloads_named
from shardtensor.tensor.rules.pointwise import is_pointwise

ROWS = torch.tensor([6, 0, 3])

WRITES = {
    **{
        name: getattr(nn.init, name)
        for name in (
            *("uniform_", "normal_", "trunc_normal_", "ones_", "zeros_", "eye_"),
            *("xavier_uniform_", "xavier_normal_", "kaiming_uniform_", "kaiming_normal_"),
        )
    },
    "constant_": lambda w: nn.init.constant_(w, 0.3),
    "slice": lambda w: w[2:6, 1::2].fill_(3),
    "transpose": lambda w: w.t()[1].copy_(torch.arange(7.0)),
    "diagonal": lambda w: w.fill_diagonal_(2),
    "mask": lambda w: w.__setitem__(w > 0, 0.5),
    "row mask": lambda w: w.__setitem__(torch.arange(7) % 2 == 0, 1.0),
    "plain mask": lambda w: w.__setitem__(torch.eye(7, 5).bool(), torch.arange(5.0)),
    "indices": lambda w: w.__setitem__(ROWS, torch.arange(5.0)),
    "two indices": lambda w: w.__setitem__((ROWS, ROWS % 5), torch.arange(3.0)),
    "columns": lambda w: w.__setitem__((slice(None), [0, -1]), 7),
    "index_fill_": lambda w: w.index_fill_(0, -ROWS, 2),
    "index_copy_": lambda w: w.index_copy_(0, ROWS, torch.ones(3, 5)),
    "index_add_": lambda w: w.index_add_(0, ROWS, torch.ones(3, 5)),
    "scatter_": lambda w: w.scatter_(0, ROWS[None], 4.0),
    "broadcast": lambda w: w.mul_(torch.arange(5.0)).sub_(torch.arange(7.0)[:, None]),
    "itself": lambda w: w.addcmul_(w, w.abs()).clamp_(-1, 1),
    "rounding": lambda w: w.sigmoid_().pow_(1.7),
    "where": lambda w: w.copy_(torch.where(w > 0, w, 0.0)),
    "out=": lambda w: torch.mul(w, 3, out=w),
    "bytes": lambda w: w.view(torch.int16).bitwise_and_(0x3FF0),
    "foreach": lambda w: torch._foreach_add_([w], torch._foreach_mul([w], 2)),
}

READS = {
    **{
        f"{name}{dims}": lambda w, name=name, dims=dims: getattr(w, name)(**dims)
        for name in ("sum", "mean", "norm", "min", "max", "amax", "argmin", "var", "std", "aminmax")
        for dims in ({}, {"dim": 0}, {"dim": -1, "keepdim": True})
    },
    "any": lambda w: (w > 8).any(),
    "all": lambda w: (w > -8).all(0),
    "count": lambda w: (w > 0).sum(),
    "norms": lambda w: [w.norm(p) for p in (0, 1, 3, torch.inf)],
    "view": lambda w: torch.var_mean(w.t()[1:, 2:], 1),
    "item": lambda w: w[6, 4].item(),
    "equal": lambda w: (
        torch.equal(w, w.clone()),
        torch.equal(w, torch.ones(7, 5)),
        w.allclose(w + 1e-9),
    ),
    "foreach_norm": lambda w: torch._foreach_norm([w, w[3], torch.ones(2)]),
}


@pytest.mark.parametrize("name", WRITES)
@on_ranks(3)
def test_writes_stay_local(name):
    tensor, dense = tensor_twins(7, 5)
    for twin in (dense, tensor):
        torch.manual_seed(1)
        with no_gather():
            WRITES[name](twin)
    assert_same_bits(tensor, dense)


@pytest.mark.parametrize("name", READS)
@on_ranks(3)
def test_reductions_exchange_only_their_results(name):
    tensor, dense = tensor_twins(7, 5)
    with no_gather():
        got = READS[name](tensor)
    torch.testing.assert_close(got, READS[name](dense))


@on_ranks(3)
def test_an_uneven_cut_does_not_change_the_last_bit():
    for dtype in (torch.float32, torch.bfloat16):
        tensor, dense = tensor_twins(31, 37, dtype=dtype)
        for function in (torch.sigmoid, lambda t: t.abs().pow(0.37), lambda t: t.add(t, alpha=0.3)):
            assert_same_bits(function(tensor), function(dense))


@pytest.mark.filterwarnings("ignore:This overload of \\w+ is deprecated")
@on_ranks(2)
def test_every_elementwise_function_gives_the_dense_bits():
    functions = [getattr(torch.Tensor, name) for name in dir(torch.Tensor)]
    functions = [
        f for f in functions if any(map(is_pointwise, overloads_named(getattr(f, "__name__", ""))))
    ]
    assert {torch.Tensor.add_, torch.Tensor.maximum, torch.Tensor.sigmoid} <= set(functions)
    (a, dense_a), (b, dense_b) = tensor_twins(7, 29), tensor_twins(7, 29)
    forms = [(), (b,), (2,), (b, b), (b, 0.5), (-1, 1.0)]
    for function, rest in itertools.product(functions, forms):
        try:
            want = function(dense_a.clone(), *(dense_b if x is b else x for x in rest))
        except (TypeError, RuntimeError, IndexError):
            continue
        if not isinstance(want, torch.Tensor):
            continue
        got = whole(function(a.clone(), *rest))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True, msg=str(function))


EDITS = {
    "foreach": lambda w: torch._foreach_sigmoid_([w, w * 2]),
    "foreach result": lambda w: w.copy_(torch._foreach_pow([w.abs()], [0.37])[0]),
    "rows": lambda w: w.view(-1)[:1140].view(20, 57)[:, :50].sigmoid_(),
    "steps": lambda w: w[:, ::2].copy_(w[:, ::2].sigmoid()),
    "broadcast": lambda w: w.abs_().pow_(torch.linspace(0.3, 2, 31)[:, None]),
}


@pytest.mark.parametrize("name", EDITS)
@on_ranks(2, 3)
def test_foreach_and_strided_results_have_the_dense_bits(name):
    for _ in range(10):
        tensor, dense = tensor_twins(31, 37)
        with no_gather():
            EDITS[name](tensor)
        EDITS[name](dense)
        assert_same_bits(tensor, dense)


@on_ranks(2)
def test_an_empty_result_has_the_dense_strides():
    tensor, dense = tensor_twins(4, 5)
    assert (-tensor[4:, 0]).stride() == (-dense[4:, 0]).stride()


@on_ranks(2)
def test_ranks_may_read_different_parts():
    tensor, dense = tensor_twins(7, 5)
    row = 6 * dist.get_rank()
    assert_close(tensor[row].sum(), dense[row].sum())
    assert tensor[6 - row, 1].item() == dense[6 - row, 1].item()
    assert torch.equal(tensor, dense + dist.get_rank()) == (dist.get_rank() == 0)


@on_ranks(3)
def test_reading_rows_moves_only_those_rows():
    tensor, dense = tensor_twins(100, 8)
    for read in (
        lambda w: w[[3, 99]],
        lambda w: w[40:42].tolist(),
        lambda w: w.index_select(0, ROWS[:2]),
    ):
        with shardtensor.trace() as record:
            torch.testing.assert_close(read(tensor), read(dense))
        assert [event.nbytes for event in record.events] == [2 * 8 * 4]


@on_ranks(2)
def test_loading_copying_and_casting_a_model_stay_local():
    model, dense = build_twins(mlp)
    state = mlp().state_dict()
    with no_gather():
        model.load_state_dict(state)
        twin = copy.deepcopy(model).to(torch.bfloat16)
        nn.init.zeros_(model[0].weight)
    dense.load_state_dict(state)
    assert isinstance(twin[0].weight, ShardedTensor)
    assert_same_state(twin, dense.bfloat16())


@on_ranks(2)
def test_operands_with_other_owners_are_fetched():
    (a, dense_a), (b, dense_b) = tensor_twins(5, 5), tensor_twins(5, 5)
    with shardtensor.trace() as record:
        a.copy_(b.t())
    assert len(record.events) == 1
    assert_same_bits(a, dense_a.copy_(dense_b.t()))
    assert type(a + dense_b) is type(a.new_zeros(2)) is torch.Tensor


@on_ranks(2)
def test_a_bad_argument_raises_at_the_call_and_changes_nothing():
    with shardtensor.init(lazy=True):
        weight = nn.Linear(3, 1).weight.data
    before = weight.clone()
    for call in (
        lambda: weight.normal_(0, -1),
        lambda: weight.add_(1j),
        lambda: weight.copy_(torch.ones(2)),
    ):
        with pytest.raises(RuntimeError):
            call()
    assert_same_bits(weight, before)


@on_ranks(2)
def test_saved_tensors_are_plain_and_keep_their_ties():
    model, dense = build_twins(mlp)
    file = io.BytesIO()
    torch.save({"a": model[0].weight.detach(), "row": model[0].weight.detach()[2]}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert loaded["row"].data_ptr() == loaded["a"][2].data_ptr()
    assert b"shardtensor" not in pickle.dumps(model)
    assert_same_state(pickle.loads(pickle.dumps(model)), dense)


@on_ranks(2)
def test_what_reads_memory_behind_the_dispatchers_back():
    tensor, dense = tensor_twins(5, 5)
    assert_same_bits(torch.tensor([tensor[0, 0], tensor[4, 4]]), dense.diagonal()[::4])
    out = shardtensor.shard(torch.empty(0))
    assert torch.linalg.inv(tensor, out=out) is out
    assert_same_bits(out, dense.inverse())
    copy.copy(tensor).zero_()
    assert not tensor.any()


def test_the_documented_table_is_the_dispatch_table():
    text = (Path(__file__).parents[2] / "docs" / "operators.md").read_text()
    documented = re.search(r"<!-- table -->\n(.*)\n<!-- end -->", text, re.DOTALL)[1]
    if torch.__version__.startswith("2.13."):
        assert documented == operator_table.markdown(), (
            "run: python tests/tensor/operator_table.py docs/operators.md"
        )
    else:
        pytest.skip("the table lists the operators of torch 2.13")
