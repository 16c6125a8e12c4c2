"""Generated constructors give the bits, dtypes, strides and generators of one process."""

import contextlib
import copy
import warnings

import pytest
import ranks
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from twins import assert_same_bits, build_twins

from shardtensor import ShardedTensor

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
# fmt: off
DTYPES = [
    *FLOATS, *FLOATS, torch.complex64, torch.complex128, torch.bool, torch.uint8, torch.int8,
    torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64,
    torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
# In float32, the last three are just under, at and over the size that a factory puts off.
SHAPES = [
    (7, 6), (6, 6), (1, 20), (3, 4, 5), (37,), (), (0, 4), (5, 0),
    (255, 257), (256, 256), (301, 299)
]
# fmt: on


def values(like, seed, shape=None):
    """Plain values that leave the default generator alone."""
    shape = like.shape if shape is None else shape
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)
    return (drawn * 3).abs().to(like.dtype)


def places(size, seed, shape=None):
    """Indices below `size`. They repeat for odd seeds."""
    generator = torch.Generator().manual_seed(seed)
    if seed % 2 or shape is not None:
        return torch.randint(min(size, 3), shape or (40,), generator=generator)
    return torch.randperm(size, generator=generator)[:4]


def along(write):
    def step(t, other, n):
        dim = n // 2 % max(t.dim(), 1)
        index = places(t.shape[dim], n)
        write(t, dim, index, values(t, n, (*t.shape[:dim], len(index), *t.shape[dim + 1 :])))

    return step


def scattered(write):
    def spread(t, dim, index, source):
        index = index.view(-1, *[1] * (t.dim() - dim - 1)).expand(source.shape)
        write(t, dim, index, source)

    return along(spread)


def put(accumulate):
    def step(t, other, n):
        index = places(t.numel(), n)
        t.put_(index, values(t, n, index.shape), accumulate=accumulate)

    return step


def index_put(accumulate):
    def step(t, other, n):
        indices = [places(size, n + d, (5, 4)).t() for d, size in enumerate(t.shape[: 1 + n % 2])]
        t.index_put_(indices, values(t, n, (4, 5, *t.shape[len(indices) :])), accumulate)

    return step


def mask(t, seed):
    return torch.rand(t.shape, generator=torch.Generator().manual_seed(seed)) < 0.4


def operand(t, other, seed):
    """Another weight where it fits. Torch leaves a write undefined that overlaps its source."""
    return other.clone() if other.shape == t.shape else values(t, seed)


FACTORIES = {
    "zeros": lambda shape, dtype: torch.zeros(shape, dtype=dtype),
    "full": lambda shape, dtype: torch.full(shape, 3, dtype=dtype),
    "randn": lambda shape, dtype: torch.randn(shape).to(dtype),
    "rand": lambda shape, dtype: torch.rand(shape, dtype=dtype),
    "scaled": lambda shape, dtype: torch.randn(shape, dtype=dtype) * 0.02,
    "normal": lambda shape, dtype: torch.normal(0.0, 0.3, shape),
    "sparse": lambda shape, dtype: (torch.rand(shape) < 0.1) * 0.02,
    "ratio": lambda shape, dtype: (torch.rand(shape) * 100).long() / 3,
    "sine": lambda shape, dtype: torch.empty(shape, dtype=torch.int32).random_(99).sin(),
    "integers": lambda shape, dtype: torch.randint(9, shape, dtype=dtype),
    "numpy": lambda shape, dtype: torch.tensor(torch.rand(shape).float().numpy() + 1),
    "joined": lambda shape, dtype: torch.cat([torch.rand(shape), torch.ones(shape)], -1),
}

VIEWS = {
    "transposed": lambda t: t.transpose(0, -1),
    "row": lambda t: t[-1],
    "column": lambda t: t[..., 0],
    "rows": lambda t: t[1:-1],
    "columns": lambda t: t[..., : t.shape[-1] // 2],
    "every other": lambda t: t[::2],
    "every third": lambda t: t[..., 1::3],
    "diagonal": lambda t: t.diagonal(),
    "flat": lambda t: t.view(-1),
    "unsqueezed": lambda t: t[None],
    "chunk": lambda t: t.chunk(3)[1],
    "expanded": lambda t: t[:1].expand(4, *t.shape[1:]),
    "real": lambda t: torch.view_as_real(t),
    "bytes": lambda t: t.view(torch.uint8),
}

# Each takes its target, another weight and a number.
WRITES = {
    "fill": lambda t, other, n: t.fill_(n),
    "normal": lambda t, other, n: t.normal_(0, 0.02),
    "uniform": lambda t, other, n: t.uniform_(-1, 1),
    "random": lambda t, other, n: t.random_(2),
    "bernoulli": lambda t, other, n: t.bernoulli_(0.3),
    "exponential": lambda t, other, n: t.exponential_(),
    "truncated": lambda t, other, n: nn.init.trunc_normal_(t, std=0.5),
    "eye": lambda t, other, n: nn.init.eye_(t),
    "scale": lambda t, other, n: t.mul_(0.37),
    "sine": lambda t, other, n: t.sin_(),
    "add": lambda t, other, n: t.add_(operand(t, other, n), alpha=1 + n % 3),
    "copy": lambda t, other, n: t.copy_(operand(t, other, n)),
    "halved": lambda t, other, n: t.copy_(t.long() / 3),
    "compared": lambda t, other, n: t.copy_((t > 0.5) * 0.3),
    "randn out": lambda t, other, n: torch.randn(t.shape, out=t),
    "rand out": lambda t, other, n: torch.rand(t.shape, out=t),
    "normal out": lambda t, other, n: torch.normal(0.0, 0.02, t.shape, out=t),
    "randint out": lambda t, other, n: torch.randint(7, t.shape, out=t),
    "mul out": lambda t, other, n: torch.mul(operand(t, other, n), 3, out=t),
    "cumsum out": lambda t, other, n: torch.cumsum(operand(t, other, n), 0, out=t),
    "masked_fill": lambda t, other, n: t.masked_fill_(mask(t, n), 1),
    "masked_scatter": lambda t, other, n: t.masked_scatter_(mask(t, n), values(t, n)),
    "mask": lambda t, other, n: t.__setitem__(mask(t, n), 1),
    "index_fill": along(lambda t, dim, index, source: t.index_fill_(dim, index, 1)),
    "index_copy": along(lambda t, *rest: t.index_copy_(*rest)),
    "index_add": along(lambda t, *rest: t.index_add_(*rest)),
    "index_add alpha": along(lambda t, *rest: t.index_add_(*rest, alpha=0.3)),
    "index_reduce": along(lambda t, *rest: t.index_reduce_(*rest, "amax")),
    "scatter": scattered(lambda t, *rest: t.scatter_(*rest)),
    "scatter value": scattered(lambda t, dim, index, source: t.scatter_(dim, index, 1)),
    "scatter_add": scattered(lambda t, *rest: t.scatter_add_(*rest)),
    "scatter_reduce": scattered(lambda t, *rest: t.scatter_reduce_(*rest, "sum")),
    "put": put(accumulate=False),
    "put add": put(accumulate=True),
    "index_put": index_put(accumulate=False),
    "index_put add": index_put(accumulate=True),
}


def viewed(tensor, chain):
    for name in chain:
        with contextlib.suppress(RuntimeError, IndexError):
            tensor = VIEWS[name](tensor)
    return tensor


def take_step(weights, kind, *details):
    if kind == "new":
        factory, shape, dtype, chain = details
        tensor = viewed(FACTORIES[factory](shape, dtype), chain)
        weights.append(nn.Parameter(tensor, tensor.dtype in FLOATS))
    elif kind == "default":
        torch.set_default_dtype(*details)
    elif kind == "copy":
        weights.append(copy.deepcopy(weights[details[0] % len(weights)]))
    else:
        name, chain, first, second, number = details
        target, other = weights[first % len(weights)], weights[second % len(weights)]
        with torch.no_grad():
            target = target.data if number % 4 < 2 else target
            WRITES[name](viewed(target, chain), viewed(other.data, chain), number)


class TorchRefusesError(Exception):
    pass


def build(program):
    weights = nn.ParameterList()
    try:
        for position, step in enumerate(program):
            try:
                take_step(weights, *step)
            except Exception as error:
                raise TorchRefusesError(position) from error
    finally:
        torch.set_default_dtype(torch.float32)
    return weights


def without_refused_steps(program):
    while True:
        try:
            torch.manual_seed(0)
            build(program)
            return program
        except TorchRefusesError as refusal:
            (position,) = refusal.args
            program = program[:position] + program[position + 1 :]


def compare_twins(program, lazy):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!shardtensor cannot reproduce)")
        program = without_refused_steps(program)
        model, dense = build_twins(lambda: build(program), lazy=lazy)
    for got, want in zip(model, dense, strict=True):
        assert isinstance(got, ShardedTensor)
        assert_same_bits(got, want)
        sizes = zip(want.shape, got.stride(), want.stride(), strict=True)
        assert not want.numel() or all(size == 1 or a == b for size, a, b in sizes)


def names(table):
    return st.sampled_from(list(table))


chains, numbers = st.lists(names(VIEWS), max_size=3), st.integers(0, 11)
new = st.tuples(st.just("new"), names(FACTORIES), names(SHAPES), names(DTYPES), chains)
write = st.tuples(st.just("write"), names(WRITES), chains, numbers, numbers, numbers)
default, copied = st.tuples(st.just("default"), names(FLOATS)), st.tuples(st.just("copy"), numbers)
steps = st.lists(write | write | write | new | default | copied, min_size=3, max_size=10)
programs = st.builds(lambda *parts: [*parts[:-1], *parts[-1]], new, default | new, new, steps)


def one_write(name, dtype=torch.float32, made=(), chain=()):
    return [("new", "randn", (7, 6), dtype, made), ("write", name, chain, 0, 0, 1)]


@pytest.mark.parametrize("lazy", [False, True], ids=["eager", "lazy"])
@pytest.mark.parametrize("size", [2, 3])
@settings(max_examples=max(settings().max_examples, 100))
@given(program=programs)
@example(program=one_write("index_add", torch.bfloat16))
@example(program=one_write("normal", made=["columns"]))
@example(program=one_write("randn out", chain=["columns"]))
@example(program=one_write("fill", made=["expanded"], chain=["row"]))
@example(program=[("default", torch.float64), ("new", "sparse", (301, 299), None, [])])
def test_any_constructor(size, lazy, program):
    ranks.run(size, compare_twins, program, lazy)
