"""Generated scripts, in which some ranks act alone and others are late, give DDP's result."""

import copy
import random
import time
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import settings
from torch import nn
from twins import batch, mlp, reloaded

import shardtensor
from shardtensor.comm import rounds

# In a line, `mine` is one of a few lists of tensors that are shaped like the weights.
TAKES = [
    "mine[:] = [w.detach().clone() for w in weights]",
    "mine[:] = copy.deepcopy(model.state_dict()).values()",
    "mine[:] = [w.detach() for w in copy.deepcopy(model).parameters()]",
    "mine[:] = torch._foreach_add(weights, 0.25)",
    "mine[:] = [w.double().mul(0.5).float() for w in weights]",
]
UPDATES = [
    "torch._foreach_lerp_(mine, weights, 0.2)",
    "for t, w in zip(mine, weights): t.mul_(0.8).add_(w, alpha=0.2)",
    "for t, w in zip(mine, weights): t -= (t - w) * torch.tensor(0.2)",
    "mine[:] = [0.8 * t + 0.2 * w for t, w in zip(mine, weights)]",
    "for t, w in zip(mine, fresh(1)): t.copy_(w)",
    "mine[0][torch.tensor([1, 4])] = 0.5; mine[0].tril_()",
]
# These leave the tensors different on each rank.
OWN_UPDATES = [
    "for t in mine: t.add_(torch.randn_like(t), alpha=0.01)",
    "mine[0].mul_(1 + rank / 8)",
]
LOOKS_AT_MINE = [
    "see(stored(mine))",
    "see([(t - w).norm().item() for t, w in zip(mine, weights)])",
    "see(mine[0][-1].tolist(), torch.equal(mine[1], weights[1]))",
    "kept = [w.clone() for w in weights]; put(mine); see(model(inputs())); put(kept)",
    "old = [w.cpu().clone() for w in weights]; put(mine); see(stored(weights)); put(old)",
    "trade(mine); see(model(inputs())); trade(mine)",
]
LOOKS = [
    "see(model(inputs()))",
    "see(stored([model.state_dict(), optimizer.state_dict()['state']]))",
    "see([w.abs().mean().item() for w in weights])",
    "see(stored({name: t.half() for name, t in model.state_dict().items()}))",
    "see(copy.deepcopy(model).double()(inputs().double()))",
]
ON_ALL_RANKS = [
    "model.load_state_dict(dict(zip(model.state_dict(), fresh(2))))",
    "for w in weights: dist.broadcast(w.data, 0)",
    "for w in weights: w.clamp_(-0.3, 0.3)",
    "dist.barrier()",
    "dist.all_reduce(torch.ones(1))",
]
LOGS = [
    "see([w.grad.square().sum().item() for w in weights])",
    "see(nn.utils.get_total_norm([w.grad for w in weights]))",
]
STEPS = [
    "optimizer.step(); optimizer.zero_grad()",
    "nn.utils.clip_grad_norm_(weights, 0.1); optimizer.step(); optimizer.zero_grad(False)",
    "[(dist.all_reduce(w.grad), w.grad.div_(3)) for w in weights]; optimizer.step()",
    "optimizer.zero_grad()",
]
BACKWARD = "with torch.enable_grad(): net(inputs()).sin().mean().backward()"
LISTS = 3


def draw(seed, size):
    """The lines of a script, and the lists that all ranks have made and changed alike."""
    choose, everyone = random.Random(seed).choice, set(range(size))
    holders, alike, lines = [set() for _ in range(LISTS)], set(), []

    def add(who, line, at=0):
        lines.extend([f"if rank in {sorted(who)}:", f"    mine = lists[{at}]", f"    {line}"])

    for kind in ["train", *(choose(KINDS) for _ in range(12)), "train"]:
        who, at = choose([everyone, everyone, {0}, {0}, everyone - {0}]), choose(range(LISTS))
        if kind in ("update", "own update", "look at mine", "drop") and not holders[at] & who:
            kind = "take"
        if kind == "train":
            add(everyone, BACKWARD)
            add(choose([(), who]), choose(LOGS))
            add(everyone, choose(STEPS))
        elif kind == "take":
            add(who, choose(TAKES), at)
            holders[at] |= who
            (alike.add if who == everyone else alike.discard)(at)
        elif kind == "drop":
            add(who, "mine.clear()", at)
            holders[at] -= who
            alike.discard(at)
        elif kind in ("update", "own update"):
            add(who := who & holders[at], choose(UPDATES if kind == "update" else OWN_UPDATES), at)
            if who != everyone or kind == "own update":
                alike.discard(at)
        elif kind == "look at mine":
            add(who & holders[at], choose(LOOKS_AT_MINE), at)
        elif kind == "late":
            add([choose(range(size))], "time.sleep(lateness)")
        else:
            add(*((who, choose(LOOKS)) if kind == "look" else (everyone, choose(ON_ALL_RANKS))))
    add(everyone, "see(stored(lists))")
    return "\n".join(lines), alike


KINDS = [
    *("train", "train", "take", "update", "update", "own update", "look at mine", "look at mine"),
    *("look", "all ranks", "all ranks", "drop", "late", "late"),
]


def execute(source, kind, lateness):
    def fresh(seed):
        generator = torch.Generator().manual_seed(seed)
        return [
            torch.rand(w.shape, generator=generator, device="cpu").to(w.device) for w in weights
        ]

    def put(values):
        for weight, value in zip(weights, values, strict=True):
            weight.data.copy_(value)

    def trade(others):
        for at, weight in enumerate(weights):
            weight.data, others[at] = others[at], weight.data

    torch.manual_seed(0)
    model, rank, seen = mlp(), dist.get_rank(), []
    net, weights, lists = kind(model), list(model.parameters()), [[] for _ in range(LISTS)]
    torch.manual_seed(1 + rank)
    names = {
        **dict(torch=torch, nn=nn, dist=dist, copy=copy, time=time, stored=reloaded),  # noqa: C408
        **locals(),
        "optimizer": torch.optim.Adam(weights, 0.01, eps=0.01),
        "inputs": lambda: batch(rank, 3),
        "see": lambda *values: seen.append(values),
    }
    with torch.no_grad():
        exec(compile(source, "the script", "exec"), names)
    dist.barrier()
    return seen, weights, lists


def compare(seed, device):
    source, alike = draw(seed, dist.get_world_size())
    # With a fast clock, a short delay stands for a long one. The last is beyond all patience.
    clock = {"_SUMMON_AFTER": 0.01, "_PATIENCE_FOR_EACH": 0.04, "IMPATIENT_AFTER": 0.15}
    lateness = (0.03, 0.1, 0.3)[seed % 3]
    with (
        ranks.default_device(device),
        warnings.catch_warnings(),
        mock.patch.multiple(rounds, **clock),
    ):
        warnings.simplefilter("ignore")
        want, _, _ = execute(source, nn.parallel.DistributedDataParallel, 0)
        try:
            got, weights, lists = execute(source, shardtensor.DistributedDataParallel, lateness)
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
            for tensor in (*weights, *(tensor for at in alike for tensor in lists[at])):
                assert tensor._store.private is None, f"{tensor._store.name} has stayed whole"
        except Exception as error:
            raise AssertionError(f"with seed {seed}:\n{source}") from error


@pytest.mark.parametrize(("size", "device"), [(2, "cpu"), (3, "cpu"), (3, ranks.accelerator)])
def test_scripts_give_what_ddp_gives(size, device):
    first = size * 10_000 + 5_000 * (device != "cpu")
    for seed in range(first, first + min(settings().max_examples // 3, 300)):
        ranks.run(size, compare, seed, device, on=device)
