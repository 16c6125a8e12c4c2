"""A rank draws its slice of the single-process stream."""

from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from twins import assert_same_bits, assert_same_state, build_twins, mlp, no_gather, tensor_twins

import shardtensor
from shardtensor.rng import Draw, cpu, draw, mt19937
from shardtensor.rng.kernel import Kernel

aten = torch.ops.aten

DRAWS = {
    "normal": lambda t, **k: t.normal_(0.5, 2.0, **k),
    "uniform": lambda t, **k: t.uniform_(-3, 1, **k),
    "random": lambda t, **k: t.random_(1, 100, **k),
    "log_normal": lambda t, **k: t.log_normal_(**k),
    "cauchy": lambda t, **k: t.cauchy_(**k),
    "geometric": lambda t, **k: t.geometric_(0.2, **k),
    "exponential": lambda t, **k: t.exponential_(**k),
    "bernoulli": lambda t, **k: t.bernoulli_(0.3, **k),
    "trunc_normal": lambda t, **k: nn.init.trunc_normal_(t, a=-1, b=1, **k),
}
VIEWS = {
    "all": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1),
    "rows": lambda t: t[1:] if t.dim() else t,
    "strided": lambda t: t[..., ::2] if t.dim() else t,
}
DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.complex64,
    torch.int64,
    torch.uint8,
]


def draw_both(shape, dtype, steps, seed, explicit):
    def program(tensor):
        torch.manual_seed(seed)
        generator = torch.Generator().manual_seed(seed + 1) if explicit else torch.default_generator
        for name, view in steps:
            try:
                DRAWS[name](VIEWS[view](tensor), **({"generator": generator} if explicit else {}))
            except RuntimeError as error:
                assert not isinstance(error, shardtensor.ShardError)
                return "not for this dtype"
        return generator.get_state().tolist()

    dense = torch.zeros(shape, dtype=dtype)
    tensor = torch.zeros_like(shardtensor.shard(dense))
    assert program(tensor) == program(dense)
    assert_same_bits(tensor, dense)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@given(
    shape=st.lists(st.sampled_from([0, 1, 2, 3, 5, 16, 17, 33]), max_size=3) | st.just([401, 333]),
    dtype=st.sampled_from(DTYPES),
    steps=st.lists(
        st.tuples(st.sampled_from(list(DRAWS)), st.sampled_from(list(VIEWS))),
        min_size=1,
        max_size=3,
    ),
    seed=st.integers(0, 2**32),
    explicit=st.booleans(),
)
def test_any_draw_gives_the_dense_values_and_state(size, shape, dtype, steps, seed, explicit):
    ranks.run(size, draw_both, shape, dtype, steps, seed, explicit)


@given(st.integers(0, 2000), st.integers(0, 400_000) | st.integers(0, 3_000_000))
def test_a_jump_lands_where_drawing_would(before, words):
    jumped, walked = (torch.Generator().manual_seed(7) for _ in range(2))
    torch.empty(before, dtype=torch.int32).random_(generator=jumped)
    mt19937.skip(jumped, words)
    torch.empty(before + words, dtype=torch.int32).random_(generator=walked)
    assert torch.equal(torch.rand(700, generator=jumped), torch.rand(700, generator=walked))


@pytest.mark.parametrize("numel", [160, 171])
@pytest.mark.parametrize("op", [aten.normal_.default, aten.log_normal_.default])
def test_a_normal_value_that_an_earlier_draw_left_over_comes_first(op, numel):
    kernel, generator = Kernel(op, (), torch.float64, torch.device("cpu"), False), torch.Generator()
    kernel.sample(1, generator)  # values are made in pairs
    state, whole = generator.get_state(), kernel.sample(numel, generator)
    # Not through `Draw`, which would notice a wrong slice and draw the whole.
    for first in (0, 1, 16, 17, 100, numel - 20):
        cpu.fill(kernel, state, numel, part := kernel.empty(20), first)
        assert_same_bits(part, whole[first : first + 20])
    assert torch.equal(cpu.end_state(kernel, state, numel), generator.get_state())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_threads_fill_the_same_values(mode):
    kernel = Kernel(aten.normal_.default, (), torch.float32, torch.device("cpu"), True)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with mode():
            Draw(kernel, 3_000_000, state).fill(out := torch.empty(2_000_001), 999_999)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(out, torch.randn(3_000_000)[999_999:])


def test_a_failed_self_check_warns_and_still_gives_the_values(monkeypatch):
    monkeypatch.setattr(draw, "_verdicts", {})
    monkeypatch.setattr(cpu, "_cost", lambda kernel: (3, False))  # as if torch had changed
    kernel = Kernel(aten.uniform_.default, (), torch.float32, torch.device("cpu"), True)
    out = torch.empty(100)
    with pytest.warns(UserWarning, match="cannot reproduce a slice"):
        Draw(kernel, 1000, torch.get_rng_state()).fill(out, 500)
    assert torch.equal(out, torch.rand(1000)[500:600])


def count_whole_draws():
    sample, sizes = Kernel.sample, []

    def counted(kernel, numel, generator):
        sizes.append(numel)
        return sample(kernel, numel, generator)

    def build():
        rows = (torch.randn(4096, 1024) * 0.02).chunk(16)
        return nn.ParameterList([torch.randn(4096, 1024) * 0.02, *rows])

    with mock.patch.object(Draw, "_slicer", lambda _: None):
        with mock.patch.object(Kernel, "sample", counted):
            twins = build_twins(build)
        assert_same_state(*twins)
    return sizes.count(4096 * 1024)


def test_a_draw_that_cannot_be_sliced_is_not_made_again_for_each_block():
    assert ranks.run(2, count_whole_draws) == [4, 4]  # for the generator, and for the values


def test_each_range_of_integers_has_its_own_self_check(monkeypatch):
    cost = cpu._cost
    monkeypatch.setattr(draw, "_verdicts", {})
    monkeypatch.setattr(cpu, "_cost", lambda k: (3, False) if k.args[0] > 2**32 else cost(k))
    state, out = torch.get_rng_state(), torch.empty(100, dtype=torch.int64)
    narrow, wide = (Kernel(aten.random_.to, (n,), out.dtype, out.device, True) for n in (9, 2**40))
    Draw(narrow, 1000, state).fill(out, 500)
    with pytest.warns(UserWarning, match="cannot reproduce a slice"):
        Draw(wide, 1000, state).fill(out, 500)
    assert torch.equal(out, torch.randint(2**40, (1000,))[500:600])


@on_ranks(3)
def test_ranks_with_other_seeds_follow_the_first_and_keep_their_own():
    torch.manual_seed(0)
    dense = mlp()
    nn.init.normal_(dense[0].weight)
    torch.manual_seed(dist.get_rank())
    nn.init.normal_(mlp()[0].weight)
    own = torch.rand(5)
    torch.manual_seed(dist.get_rank())
    with shardtensor.init():
        model = mlp()
    with no_gather():
        nn.init.normal_(model[0].weight)
    assert_same_state(model, dense)
    assert_same_bits(torch.rand(5), own)


@on_ranks(2)
def test_a_draw_like_an_expanded_view_has_its_memory_order():
    results = []
    for tensor in tensor_twins(5, 4):
        torch.manual_seed(1)
        results.append(torch.randn_like(tensor.t().expand(2, 4, 5)))
    assert results[0].stride() == results[1].stride()
    assert_same_bits(*results)


@on_ranks(2)
def test_an_explicit_generator_follows_the_first_rank():
    tensor, dense = tensor_twins(9, 11)
    tensor.bernoulli_(0.5, generator=torch.Generator().manual_seed(dist.get_rank()))
    assert_same_bits(tensor, dense.bernoulli_(0.5, generator=torch.Generator().manual_seed(0)))
    tensor.normal_(generator=torch.Generator().manual_seed(dist.get_rank()))
    assert_same_bits(tensor, dense.normal_(generator=torch.Generator().manual_seed(0)))


@on_ranks(2)
def test_a_rank_draws_only_its_share_of_the_last_draw():
    def build():
        layer = nn.Linear(512, 512, bias=False)
        nn.init.normal_(layer.weight)
        layer.token = nn.Parameter(torch.randn(512, 512) * 0.02)
        return layer

    _, dense = build_twins(build)  # also runs the self-checks
    torch.manual_seed(0)
    with torch.profiler.profile(record_shapes=True) as profile, shardtensor.init():
        model = build()
    draws = [e for e in profile.events() if e.name in ("aten::normal_", "aten::uniform_")]
    real = [e for e in draws if "PythonSubclass" not in [child.name for child in e.cpu_children]]
    drawn = sum(torch.Size(e.input_shapes[0]).numel() for e in real)
    assert 512 * 512 <= drawn < 1.01 * 512 * 512, drawn
    assert_same_state(model, dense)
