"""The model and the loop that tests of checkpoints save and resume."""

from pathlib import Path

import torch
import torch.distributed as dist
from loops import mean_square
from places import reach
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from twins import mlp

import shardtensor

VERSIONS = [Path(__file__).parents[1] / "fixtures" / f"version_{number}" for number in (1, 2)]


def build():
    model = mlp().insert(2, nn.Dropout(0.2)).append(nn.Linear(3, 1))
    model.register_buffer("count", torch.randn(2))
    return model


def make(kind, seed):
    torch.manual_seed(seed)
    with shardtensor.init(lazy=kind == "lazy", enabled=kind in ("sharded", "lazy")):
        model = build().eval()
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 + seed)


def train(model, optimizer, steps, rank=0):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(mean_square(model, rank, step))
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def save_seed(seed, place, in_background=False):
    model, folder = make("sharded", seed)[0], reach(place)
    if in_background:
        shardtensor.async_save(model, folder).result()
    else:
        shardtensor.save(model, folder)


def seed_in(place):
    model, _ = make("plain", 5)
    shardtensor.load(model, reach(place))
    twins = {seed: make("plain", seed)[0].parameters() for seed in range(3)}
    return next(s for s, twin in twins.items() if all(map(torch.equal, model.parameters(), twin)))
