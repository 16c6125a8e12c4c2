"""Small models and loops, made from awkward parts, train as they do under real DDP."""

import contextlib
import functools
import random
import warnings
from dataclasses import dataclass

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import Adjoint, Project, assert_close, build_twins

import shardtensor
from shardtensor.training.autograd.no_sync import accumulating

WIDTH = 5
PARTS = [
    *("in place", "norm", "scalar", "branch", "frozen", "noise", "inner checkpoint", "statistics"),
    *("tensor hook", "kept feature", "tie", "clamp", "assign", "neighbour", "sum of a weight"),
    *("forces", "slope of a weight", "function", "adjoint", "decay", "decay inside"),
]
CHANGES = ["freeze", "cast", "move", "replace", "hook", "keep a gradient", "gather"]
CLOSE = {"atol": 2e-4, "rtol": 2e-3, "check_dtype": False, "check_device": False}
SAVED_TENSOR_HOOKS = {
    "none": contextlib.nullcontext,
    "copying": lambda: saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t),
    "keeping": lambda: saved_tensors_hooks(lambda t: [t.detach()], lambda kept: kept[0]),
}


@dataclass(frozen=True)
class Program:
    blocks: tuple[frozenset[str], ...]
    paths: str
    recomputes: bool
    units: str
    reshards: bool
    kept_bytes: int
    offloads: bool
    policy: str
    accumulation: str
    forwards: int
    keeps_zeros: bool
    saved_tensor_hooks: str
    after_forward: str
    models: int
    reader: str
    # What is done to the model after each of the first two steps.
    changes: tuple[frozenset[str], ...]
    is_uneven: bool
    seed: int


programs = st.builds(
    Program,
    st.lists(st.frozensets(st.sampled_from(PARTS), max_size=4), min_size=2, max_size=5).map(tuple),
    st.sampled_from(["same", "same each rank", "skip", "any"]),
    st.booleans(),
    st.sampled_from(["default", "nested", "one"]),
    st.booleans(),
    st.sampled_from([0, 0, 1000, 1 << 20]),
    st.booleans(),
    st.sampled_from(["none", "wider", "narrower"]),
    st.sampled_from(["none", "plain", "no_sync", "sharded no_sync"]),
    st.integers(1, 3),
    st.booleans(),
    st.sampled_from(list(SAVED_TENSOR_HOOKS)),
    st.sampled_from(["nothing", "slopes", "penalty"]),
    st.integers(1, 2),
    st.sampled_from(["none", "none", "first", "last", "all but the first"]),
    st.tuples(*[st.frozensets(st.sampled_from(CHANGES), max_size=3)] * 2),
    st.booleans(),
    st.integers(0, 1000),
)


class Gathered:
    """The peak of the memory that whole weights have been seen in, and that is still allocated."""

    def __init__(self):
        self.seen, self.sizes, self.peak = {}, {}, 0

    def look(self, *layers):
        for layer in layers:
            if not isinstance(layer.bias, shardtensor.ShardedTensor):
                memory = layer.bias.untyped_storage()
                self.seen[StorageWeakRef(memory)] = memory.nbytes()
                self.sizes[layer] = max(memory.nbytes(), self.sizes.get(layer, 0))
        self.seen = {memory: size for memory, size in self.seen.items() if not memory.expired()}
        self.peak = max(self.peak, sum(self.seen.values()))

    def bound(self, program):
        """Two units beside the outermost, or one copy of each if they are kept."""
        sizes = sorted(self.sizes.values())
        return min(sum(sizes[-3:] if program.reshards else sizes) + program.kept_bytes, sum(sizes))


class Layer(nn.Linear):
    def __init__(self, gathered, outputs=WIDTH):
        super().__init__(WIDTH, outputs)
        self.gathered = gathered

    def forward(self, x):
        self.gathered.look(self)
        result = super().forward(x)
        if result.requires_grad:
            result.register_hook(lambda _: self.gathered.look(self))
        return result


class Block(nn.Module):
    def __init__(self, parts, program, gathered):
        super().__init__()
        self.parts, self.program = parts, program
        self.inner, self.side = Layer(gathered), Layer(gathered)
        self.norm = nn.LayerNorm(WIDTH) if "norm" in parts else nn.Identity()
        self.gain = nn.Parameter(torch.tensor(0.7)) if "scalar" in parts else 1
        self.average = nn.Parameter(torch.ones(WIDTH), requires_grad=False)
        self.inner.weight.requires_grad_("frozen" not in parts)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def body(self, x):
        return self.norm(self.inner(x).tanh()) * self.gain

    def forward(self, x, takes_branch):
        parts, program = self.parts, self.program
        is_alike = program.paths == "same" and not program.is_uneven
        if "decay inside" in parts and is_alike and not program.recomputes:
            with torch.no_grad():
                self.average.mul_(1 - 1e-9)
        is_checkpointed = "inner checkpoint" in parts
        x = x + (checkpoint(self.body, x, use_reentrant=False) if is_checkpointed else self.body(x))
        if "noise" in parts:
            x = x + nn.functional.dropout(self.inner.bias, 0.5)
        # Under offload, a custom function takes only the weights of a unit that is running.
        if "function" in parts and not (program.offloads and program.units == "nested"):
            x = Project.apply(x, self.side.weight)
        if "adjoint" in parts:
            x = x + Adjoint.apply(self.side, x, *self.side.parameters())
        if "forces" in parts:
            x = x - torch.autograd.grad(self.inner(x).sin().sum(), x, create_graph=True)[0] / 4
        if "slope of a weight" in parts:
            # This reaches earlier calls too, which a checkpoint could not compute once more.
            total = self.inner(x.detach() if self.program.recomputes else x).sin().mean()
            x = x + torch.autograd.grad(total, self.inner.bias, retain_graph=True)[0]
        return self.side(x) if "branch" in parts and takes_branch else x


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.gathered = program, Gathered()
        self.stem, self.head = Layer(self.gathered), nn.Linear(WIDTH, 2)
        self.blocks = nn.ModuleList(Block(p, program, self.gathered) for p in program.blocks)
        for block in self.blocks[1:]:
            if "tie" in block.parts:
                block.side.weight = self.blocks[0].side.weight

    def forward(self, x, path, is_first):
        x, extra, self.features = self.stem(x), 0, []
        for block in self.blocks if is_first else ():
            if "clamp" in block.parts:
                block.inner.bias.data.clamp_(-0.2, 0.2)
            if "assign" in block.parts:
                block.side.bias.data = block.side.bias.data * 0.5
            if "decay" in block.parts:
                block.average.data = block.average.data * (1 - 1e-9) + 1e-9 * self.head.bias.data[0]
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
        return self.head(x).tanh().square().mean() + extra + sum(f.mean() for f in self.features)


class Several(nn.Module):
    """DDP averages once for each forward, so several of them go into one call of its own."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, paths):
        return sum(self.model(x, path, not at) for at, path in enumerate(paths))


def add_hooks(model):
    fired = []
    for block in model.blocks:
        if "kept feature" in block.parts and not model.program.recomputes:
            block.register_forward_hook(lambda _, args, output: model.features.append(output))
        if "tensor hook" in block.parts:
            block.inner.bias.register_hook(lambda gradient: gradient.clamp(-0.01, 0.02))
    model.head.weight.register_post_accumulate_grad_hook(lambda _: fired.append(None))
    return fired


def path_for(program, *when):
    count, own = len(program.blocks), random.Random(str((program.seed, dist.get_rank(), when)))
    dice = random.Random(str((program.seed, when))) if program.paths == "same each rank" else own
    numbers = {
        "same": range(count),
        "skip": [number for number in range(count) if dice.random() < 0.6],
    }.get(program.paths) or dice.choices(range(count), k=dice.randrange(count + 2))
    return [(number, own.random() < 0.5) for number in numbers]


def gradients_of(models):
    return {name: p.grad for name, p in models.named_parameters()}


def step(program, models, calls, no_sync, number):
    """Everything that the step reads. `no_sync` is the first model's alone."""
    reads = {}
    for micro in range(1 if program.accumulation == "none" else 2):
        torch.manual_seed(hash((program.seed, dist.get_rank(), number, micro)) % 2**31)
        is_held = program.accumulation.endswith("no_sync") and not micro
        x = torch.randn(2 + dist.get_rank(), WIDTH, device=models[0].blocks[0].mean.device)
        x = x.double().requires_grad_()
        with no_sync() if is_held else contextlib.nullcontext():
            with SAVED_TENSOR_HOOKS[program.saved_tensor_hooks]():
                loss = 0
                for at, call in enumerate(calls):
                    count = program.forwards + program.is_uneven * (dist.get_rank() + number) % 2
                    paths = [path_for(program, number, micro, at, n) for n in range(count)]
                    loss = loss + call(x + loss / 8, paths)
            if program.after_forward == "slopes":
                weights = [models[0].stem.weight, models[0].blocks[0].side.weight]
                options = {"retain_graph": True, "materialize_grads": True}
                slopes = torch.autograd.grad(loss, weights, **options)
                reads |= {("slope", micro, at): slope for at, slope in enumerate(slopes)}
            elif program.after_forward == "penalty":
                loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().mean()
            loss.backward()
        if is_held and program.accumulation == "no_sync":
            own = gradients_of(models).items()
            reads |= {("held", name): None if g is None else g.clone() for name, g in own}
    return reads | gradients_of(models)


def read_alone(program, models, dense):
    """The other ranks go on to clip."""
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    if {"first": not rank, "last": rank == last, "all but the first": rank}.get(program.reader):
        seen = []
        for twin in (models, dense):
            head = twin[0].head.weight
            with torch.no_grad():
                x = torch.ones(2, WIDTH, dtype=torch.float64, device=twin[0].blocks[0].mean.device)
                x = (
                    x
                    if twin is dense
                    else x.to(torch.float32 if program.policy == "narrower" else x.dtype)
                )
                seen.append([(head.grad / head.abs().add(1)).tolist(), twin[0].head(x).tolist()])
        torch.testing.assert_close(*seen, **CLOSE)


def change(program, changes, model, is_dense):
    """Between a step and its `zero_grad`. Returns the gradient that it keeps, if any."""
    first, last = model.blocks[0], model.blocks[-1]
    if "freeze" in changes:
        for parameter in (model.stem.bias, last.inner.weight):
            parameter.requires_grad_(not parameter.requires_grad)
    for layer in (model.stem, last.inner) if "cast" in changes else ():
        dtype = layer.weight.dtype
        layer.float().double()
        if is_dense or program.policy == "none":  # or else the policy hides the new dtype
            layer.to(dtype)
    for layer in (model.head, first.inner) if "move" in changes else ():
        place = layer.weight.device
        for parameter in layer.cpu().to(place).parameters():
            parameter.data = parameter.data.clone()
            # An offloaded gradient is on the host already, so the move has not copied it.
            if program.offloads and parameter.grad is not None:
                parameter.grad = parameter.grad.clone()
    if "replace" in changes:
        first.inner.bias = nn.Parameter(first.inner.bias.detach() * 0.5)
    if "hook" in changes:
        first.side.bias.register_hook(lambda gradient: gradient * 2)
        last.register_forward_pre_hook(lambda _, args: (args[0] * 0.9, args[1]))
    if "gather" in changes and not is_dense:
        with shardtensor.gathered(last):
            pass
    return [model.head.weight.grad[1]] if "keep a gradient" in changes else []


def train(program, device):
    # DDP computes in float64. A policy widens float32 shards to that, or narrows float64 ones.
    build = lambda: nn.ModuleList(Model(program) for _ in range(program.models))  # noqa: E731
    twins = models, dense = build_twins(build, device=device)
    for twin in twins[program.policy == "wider" :]:
        for block in (block for model in twin.double() for block in model.blocks):
            block.mean = block.mean.float()
    # DDP sees one forward where we see several.
    has_buffers = program.forwards == 1 and not program.is_uneven
    options = {"find_unused_parameters": True, "broadcast_buffers": has_buffers, "init_sync": False}
    ddps, kept = None, [[], []]
    dtype = {"wider": torch.float64, "narrower": torch.float32}.get(program.policy)
    for model in models:
        shardtensor.wrap(
            model,
            units={"default": None, "nested": [Block, nn.Linear], "one": []}[program.units],
            precision=dtype and MixedPrecisionPolicy(dtype),
            reshard_after_forward=program.reshards,
            broadcast_buffers=has_buffers,
            keep_gathered=program.kept_bytes,
            offload=CPUOffloadPolicy() if program.offloads else None,
        )
    fired = [[add_hooks(model) for model in twin] for twin in twins]
    keeps_whole = program.accumulation == "no_sync"
    no_sync = functools.partial(accumulating, models[0], keeps_whole=keeps_whole)
    for number, changes in enumerate([*program.changes, frozenset()]):
        if ddps is None:
            ddps = [nn.parallel.DistributedDataParallel(Several(m), **options) for m in dense]
            optimizers = [torch.optim.SGD(twin.parameters(), 0.05, 0.5) for twin in twins]
        want = step(program, dense, ddps, ddps[0].no_sync, number)
        got = step(program, models, list(map(Several, models)), no_sync, number)
        for name in want:
            assert (got[name] is None) == (want[name] is None), (number, name)
            if want[name] is not None:
                assert_close(got[name], want[name], **CLOSE, msg=lambda m, n=name: f"{n}: {m}")
        read_alone(program, *twins)
        assert_close(
            shardtensor.clip_grad_norm_(models.parameters(), 0.5),
            nn.utils.clip_grad_norm_(dense.parameters(), 0.5),
            **CLOSE,
        )
        if changes & {"freeze", "cast", "move", "replace"}:  # which DDP cannot follow
            for ddp in ddps:
                ddp._remove_autograd_hooks()
            ddps = None
        for twin, optimizer, own in zip(twins, optimizers, kept, strict=True):
            optimizer.step()
            own += change(program, changes, twin[0], twin is dense)
            twin.zero_grad(set_to_none=not program.keeps_zeros)
    for pair in zip(*kept, strict=True):
        assert_close(*pair, **CLOSE)
    for (name, got), want in zip(
        models.state_dict().items(), dense.state_dict().values(), strict=True
    ):
        is_tiny_step = name.endswith("average") and program.policy != "wider"
        assert_close(got, want, **CLOSE | ({"atol": 1e-11, "rtol": 0} if is_tiny_step else {}))
    assert fired[0] == fired[1]
    # A graph that is made in a backward outside forward keeps the weights that it has used. So does
    # a checkpoint that has computed again for a backward inside forward, which retains its graph.
    is_retained = program.recomputes and any("slope of a weight" in p for p in program.blocks)
    # Saved-tensor hooks that keep what they are given hold the weights of a graph made in forward.
    is_retained |= program.saved_tensor_hooks == "keeping" and any(
        "forces" in parts for parts in program.blocks
    )
    for model in models if program.after_forward != "penalty" and not is_retained else ():
        assert 0 < model.gathered.peak <= model.gathered.bound(program), model.gathered.peak


def train_on_rank(program, device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DDP's, of its arguments
        train(program, device)


@pytest.mark.parametrize(
    ("size", "device"),
    [
        (2, "cpu"),
        (3, "cpu"),
        (2, ranks.accelerator),
        pytest.param(3, ranks.accelerator, marks=pytest.mark.thorough),
    ],
)
def test_programs_train_as_under_ddp(size, device):
    count = settings().max_examples // (3 if device == "cpu" else 6)

    @settings(max_examples=count, phases=[Phase.generate])  # shrinking takes many minutes
    @given(program=programs)
    def compare(program):
        ranks.run(size, train_on_rank, program, device, on=device)

    # Seeded, and with other programs in each world.
    (seed(f"{size} {device}")(compare) if settings().derandomize else compare)()
