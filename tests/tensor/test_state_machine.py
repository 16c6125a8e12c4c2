"""Random programs over a few tensors, with a dense twin compared after every step."""

import copy

import pytest
import ranks
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from torch import nn
from twins import assert_same_bits, whole

import shardtensor
from shardtensor import ShardedTensor

_SLOTS = 4

# Each takes two tensors and a small number, and returns a tensor for a slot or None.
STEPS = {
    "slice": lambda a, b, n: a[n % 3 :: 1 + n % 2],
    "slice_last": lambda a, b, n: a[..., n % 2 : 2 + n],
    "select": lambda a, b, n: a.select(n % 2, n % 3 - 1),
    "transpose": lambda a, b, n: a.transpose(0, -1),
    "reshape": lambda a, b, n: a.reshape(-1, 1 + n % 3),
    "flatten": lambda a, b, n: a.flatten(),
    "unsqueeze": lambda a, b, n: a.unsqueeze(n % 2),
    "diagonal": lambda a, b, n: a.diagonal(n % 3 - 1),
    "expand": lambda a, b, n: a.expand(2, *a.shape),
    "unfold": lambda a, b, n: a.unfold(0, 2, 1 + n % 3),
    "chunk": lambda a, b, n: a.chunk(2, -1)[-1],
    "alias": lambda a, b, n: a.data if n % 2 else a.detach(),
    "as_bytes": lambda a, b, n: a.view(torch.uint8)[..., :: a.itemsize].fill_(n).sum() * 0,
    "t_": lambda a, b, n: a.t_(),
    "fill": lambda a, b, n: a.fill_(n),
    "zero": lambda a, b, n: a.zero_(),
    "scale": lambda a, b, n: a.mul_(0.5).add_(n),
    "add": lambda a, b, n: a.add_(b),
    "copy": lambda a, b, n: a.copy_(b),
    "copy_plain": lambda a, b, n: a.copy_(torch.arange(a.numel()).view(a.shape)),
    "mask": lambda a, b, n: a.__setitem__(a > 0.2 * n, n),
    "rows": lambda a, b, n: a.__setitem__([0, -1], n),
    "index_add": lambda a, b, n: a.index_add_(0, torch.tensor([0]), torch.ones_like(whole(a)[:1])),
    "fallback": lambda a, b, n: a.tril_(),
    "normal": lambda a, b, n: a.normal_(),
    "uniform": lambda a, b, n: a.uniform_(-1, n),
    "bernoulli": lambda a, b, n: a.bernoulli_(0.5),
    "randn_like": lambda a, b, n: torch.randn_like(a),
    "cast": lambda a, b, n: a.to([torch.float64, torch.bfloat16, torch.float32][n % 3]),
    "clone": lambda a, b, n: a.clone(),
    "contiguous": lambda a, b, n: a.contiguous(),
    "deepcopy": lambda a, b, n: copy.deepcopy(a),
    "product": lambda a, b, n: a * b,
    "negate": lambda a, b, n: -a,
    "maximum": lambda a, b, n: a.amax(0) + 0,  # in torch too, either of 0.0 and -0.0 may win
    "set_data": lambda a, b, n: setattr(a, "data", b),
    "set_plain_data": lambda a, b, n: setattr(a, "data", torch.randn(3 + n, 2)),
}

_dense, _sharded = [], []


def begin(shapes, lazy):
    def build():
        return nn.ParameterList(nn.Parameter(torch.randn(shape), False) for shape in shapes)

    _dense[:] = [parameter.data for parameter in build()]
    torch.manual_seed(0)
    with shardtensor.init(lazy=lazy):
        model = build()
    _sharded[:] = [parameter.data for parameter in model]


def take_step(name, first, second, target, number):
    def attempt(slots):
        torch.manual_seed(number)
        try:
            return STEPS[name](slots[first], slots[second], number), torch.get_rng_state()
        except (RuntimeError, IndexError) as error:
            return error, None

    a, b = _dense[first], _dense[second]
    # Torch itself leaves the result of a write undefined if elements of it or its source overlap.
    is_write = name not in list(STEPS)[:12]
    if is_write and not _sharded[first]._window.nested and 0 not in a.stride():
        return
    if (
        name in ("add", "copy")
        and a.untyped_storage() is b.untyped_storage()
        and not (a.is_contiguous() and b.is_contiguous())
    ):
        return
    (want, want_state), (got, got_state) = attempt(_dense), attempt(_sharded)
    if isinstance(got, Exception) and not isinstance(want, Exception):
        raise got
    assert isinstance(want, Exception) == isinstance(got, Exception), want
    if not isinstance(want, Exception):
        assert torch.equal(got_state, want_state)
        if want is not None:
            if not isinstance(got, ShardedTensor):
                got, want = shardtensor.shard(got), want.clone()
            _dense[target], _sharded[target] = want, got
    for got, want in zip(_sharded, _dense, strict=True):
        assert got.is_contiguous() == want.is_contiguous()
        # Reading a copy leaves the original's pending writes pending.
        assert_same_bits(copy.deepcopy(got), want)


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.thorough), 3])
def test_random_programs(size):
    slot = st.integers(0, _SLOTS - 1)
    shape = st.sampled_from([(5, 4), (4, 5), (7, 4), (4,), (5,), (1, 4), (2, 3, 4), (9, 9), ()])

    class Machine(RuleBasedStateMachine):
        @initialize(shapes=st.lists(shape, min_size=_SLOTS, max_size=_SLOTS), lazy=st.booleans())
        def build(self, shapes, lazy):
            ranks.run(size, begin, shapes, lazy)

        @rule(
            name=st.sampled_from(list(STEPS)),
            first=slot,
            second=slot,
            target_slot=slot,
            number=st.integers(0, 5),
        )
        def step(self, name, first, second, target_slot, number):
            ranks.run(size, take_step, name, first, second, target_slot, number)

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=25))
