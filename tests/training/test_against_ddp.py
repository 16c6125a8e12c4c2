"""Small models and loops, made from awkward parts, train as they do under real DDP."""

import contextlib
import random
import warnings
from dataclasses import dataclass

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint
from twins import assert_close, build_twins

import shardtensor

WIDTH = 5
PARTS = [
    "in place",
    "norm",
    "scalar",
    "branch",
    "frozen",
    "noise",
    "inner checkpoint",
    "statistics",
]
PARTS += ["tensor hook", "kept feature", "tie", "clamp", "assign", "neighbour", "sum of a weight"]


@dataclass(frozen=True)
class Program:
    blocks: tuple[frozenset[str], ...]
    paths: str
    recomputes: bool
    units: str
    reshards: bool
    has_policy: bool
    accumulation: str
    forwards: int
    keeps_zeros: bool
    seed: int


programs = st.builds(
    Program,
    st.lists(st.frozensets(st.sampled_from(PARTS), max_size=4), min_size=2, max_size=4).map(tuple),
    st.sampled_from(["same", "same each rank", "skip", "any"]),
    st.booleans(),
    st.sampled_from(["default", "nested", "one"]),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["none", "plain", "no_sync"]),
    st.integers(1, 2),
    st.booleans(),
    st.integers(0, 1000),
)


class Block(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts = parts
        self.inner, self.side = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH) if "norm" in parts else nn.Identity()
        self.gain = nn.Parameter(torch.tensor(0.7)) if "scalar" in parts else 1
        self.inner.weight.requires_grad_("frozen" not in parts)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def body(self, x):
        return self.norm(self.inner(x).tanh()) * self.gain

    def forward(self, x, takes_branch):
        is_checkpointed = "inner checkpoint" in self.parts
        x = x + (checkpoint(self.body, x, use_reentrant=False) if is_checkpointed else self.body(x))
        if "noise" in self.parts:
            x = x + nn.functional.dropout(self.inner.bias, 0.5)
        return self.side(x) if "branch" in self.parts and takes_branch else x


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.stem, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(map(Block, program.blocks))
        for block in self.blocks[1:]:
            if "tie" in block.parts:
                block.side.weight = self.blocks[0].side.weight

    def forward(self, x, path, is_first):
        x, extra, self.features = self.stem(x.double()), 0, []
        for block in self.blocks if is_first else ():
            if "clamp" in block.parts:
                block.inner.bias.data.clamp_(-0.2, 0.2)
            if "assign" in block.parts:
                block.side.bias.data = block.side.bias.data * 0.5
        for number, takes_branch in path:
            block = self.blocks[number]
            if self.program.recomputes:
                x = checkpoint(block, x, takes_branch, use_reentrant=False)
            else:
                x = block(x, takes_branch)
            if "in place" in block.parts:
                x = x.mul_(0.9).relu_().clone()
            if "neighbour" in block.parts:
                x = x @ self.blocks[number - 1].side.weight
            if "statistics" in block.parts:
                block.mean.lerp_(x.detach().mean(0).float(), 0.5)
                x = x - block.mean.clone()
        for block in self.blocks:
            if "sum of a weight" in block.parts:
                extra = extra + block.inner.bias.square().sum()
        return self.head(x).square().mean() + extra + sum(f.mean() for f in self.features)


def add_hooks(model):
    fired = []
    for block in model.blocks:
        if "kept feature" in block.parts and not model.program.recomputes:
            block.register_forward_hook(lambda _, args, output: model.features.append(output))
        if "tensor hook" in block.parts:
            block.inner.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.02))
    model.head.weight.register_post_accumulate_grad_hook(fired.append)
    return fired


def path_for(program, *when):
    count, own = len(program.blocks), random.Random(str((program.seed, dist.get_rank(), when)))
    dice = random.Random(str((program.seed, when))) if program.paths == "same each rank" else own
    numbers = {
        "same": range(count),
        "skip": [number for number in range(count) if dice.random() < 0.6],
    }.get(program.paths) or dice.choices(range(count), k=dice.randrange(count + 2))
    return [(number, own.random() < 0.5) for number in numbers]


def step(program, model, call, no_sync, number):
    for micro in range(1 if program.accumulation == "none" else 2):
        torch.manual_seed(hash((program.seed, dist.get_rank(), number, micro)) % 2**31)
        is_held = program.accumulation == "no_sync" and not micro
        with no_sync() if is_held else contextlib.nullcontext():
            x = torch.randn(2 + dist.get_rank(), WIDTH, device=model.head.weight.device)
            path = path_for(program, number, micro)
            # DDP averages once for each forward, so two of them go into one call of its own.
            paths = [path, path_for(program, number, micro, 1)][: program.forwards]
            call(x, paths).backward()
    return {name: p.grad for name, p in model.named_parameters()}


class Twice(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, paths):
        return sum(self.model(x, path, not at) for at, path in enumerate(paths))


def train(program, device):
    # Under the policy, forward runs in float64 on float32 shards, as DDP's does on float64 copies.
    model, dense = build_twins(lambda: Model(program), device=device)
    model = model if program.has_policy else model.double()
    dense.double()
    for block in (*model.blocks, *dense.blocks):
        block.mean = block.mean.float()
    has_buffers = program.forwards == 1  # DDP sees one forward where we see two
    ddp = nn.parallel.DistributedDataParallel(
        Twice(dense), find_unused_parameters=True, broadcast_buffers=has_buffers
    )
    shardtensor.wrap(
        model,
        units={"default": None, "nested": [Block, nn.Linear], "one": []}[program.units],
        precision=MixedPrecisionPolicy(torch.float64) if program.has_policy else None,
        reshard_after_forward=program.reshards,
        broadcast_buffers=has_buffers,
    )
    fired = [add_hooks(twin) for twin in (model, dense)]
    optimizers = [torch.optim.SGD(twin.parameters(), 0.05, 0.5) for twin in (model, dense)]
    close = {"atol": 2e-4, "rtol": 2e-3, "check_dtype": False}
    for number in range(3):
        want = step(program, dense, ddp, ddp.no_sync, number)
        got = step(program, model, Twice(model), lambda: shardtensor.no_sync(model), number)
        for name in want:
            assert (got[name] is None) == (want[name] is None), (number, name)
            if want[name] is not None:
                assert_close(got[name], want[name], **close, msg=lambda m, n=name: f"{n}: {m}")
        assert_close(
            shardtensor.clip_grad_norm_(model.parameters(), 0.5),
            nn.utils.clip_grad_norm_(dense.parameters(), 0.5),
            **close,
        )
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=not program.keeps_zeros)
    for got, want in zip(model.state_dict().values(), dense.state_dict().values(), strict=True):
        assert_close(got, want, **close)
    assert len(fired[0]) == len(fired[1])


def train_on_rank(program, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DDP's, of its arguments
        train(program, device)


@pytest.mark.parametrize("device", ["cpu", ranks.accelerator])
@pytest.mark.parametrize("size", [2, 3])
def test_programs_train_as_under_ddp(size, device):
    @settings(max_examples=settings().max_examples // 3)
    @given(program=programs)
    def compare(program):
        ranks.run(size, train_on_rank, program, device, on=device)

    # Seeded, and with other programs in each world.
    (seed(f"{size} {device}")(compare) if settings().derandomize else compare)()
