"""What one rank's host does in a step as the world grows, beside FSDP2.

This is a simulation: torch's fake process group stands for the other ranks, and the tensors are
tiny, so what is left is the cost of issuing a step.
"""

import argparse
import cProfile
import functools
import itertools
import pstats
import statistics
import time
import warnings
from collections.abc import Callable

import harness
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardtensor
from shardtensor import internals

BLOCKS, LAYERS, WIDTH = 16, 9, 16
POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


def build() -> nn.Module:
    blocks = (
        nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))) for _ in range(BLOCKS)
    )
    return nn.Sequential(*blocks)


def ours() -> nn.Module:
    with shardtensor.init():
        model = build()
    return shardtensor.wrap(model, precision=POLICY)


def fsdp2() -> nn.Module:
    model, mesh = build(), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=POLICY)
    return model


METHODS = {"shardtensor": ours, "FSDP2": fsdp2}


def make_step(name: str, implementation: str = "fused") -> Callable[[], None]:
    model, inputs = METHODS[name](), torch.ones(4, WIDTH)
    optimizer = torch.optim.AdamW(model.parameters(), **{implementation: True})

    def step() -> None:
        model(inputs).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return step


def measure(ranks: int, implementation: str, steps: int) -> harness.Figures:
    """Both in one process, a step of each in turn, so that they meet the same noise."""
    warnings.simplefilter("ignore")
    internals.start_fake_process_group(ranks)
    contenders = {name: make_step(name, implementation) for name in METHODS}
    times: dict[str, list[float]] = {name: [] for name in METHODS}
    for _ in range(steps):
        for name, step in contenders.items():
            start = time.process_time()
            step()
            times[name].append(time.process_time() - start)
    figures = {f"{name} ms": statistics.median(times[name]) * 1000 for name in METHODS}
    for name, step in contenders.items():
        with cProfile.Profile() as profile:
            step()
        figures[f"{name} calls"] = pstats.Stats(profile).total_calls
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 512, 4096])
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    results = harness.in_turns(
        {
            case: functools.partial(harness.run, measure, 1, *case, options.steps, group=False)
            for case in itertools.product(options.ranks, ("fused", "foreach"))
        },
        options.repeats,
    )
    harness.print_table(
        (
            "Ranks (simulated)",
            "AdamW",
            "CPU ms",
            "FSDP2 ms",
            "÷ FSDP2",
            "Python calls",
            "FSDP2 calls",
        ),
        (
            (
                *case,
                f["shardtensor ms"],
                f["FSDP2 ms"],
                f["shardtensor ms"] / f["FSDP2 ms"],
                int(f["shardtensor calls"]),
                int(f["FSDP2 calls"]),
            )
            for case, f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
