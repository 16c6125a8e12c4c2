"""What a moving average of 300 tensors costs one rank's host, beside FSDP2.

This is a simulation: torch's fake process group stands for the other ranks. Each time includes the
meeting after which the queued operators run, which a training loop has anyway.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import harness
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import shardtensor
from shardtensor import internals
from shardtensor.comm.channel import channel_of

Update = Callable[[list[Tensor], list[Tensor]], None]


def in_place(averages: list[Tensor], weights: list[Tensor]) -> None:
    for average, weight in zip(averages, weights, strict=True):
        average.mul_(0.99).add_(weight.data, alpha=0.01)


def with_temporaries(averages: list[Tensor], weights: list[Tensor]) -> None:
    for average, weight in zip(averages, weights, strict=True):
        average.sub_(0.01 * (average - weight))


def foreach(averages: list[Tensor], weights: list[Tensor]) -> None:
    torch._foreach_lerp_(averages, weights, 0.01)


UPDATES = {"mul_, add_": in_place, "with temporaries": with_temporaries, "_foreach_lerp_": foreach}


def build(ranks: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(1, 64 * ranks) for _ in range(150)))


def measure(ranks: int, name: str, steps: int) -> harness.Figures:
    """Both in one process, in turns, so that they meet the same noise."""
    internals.start_fake_process_group(ranks)
    models = {"ours": shardtensor.shard(build(ranks)), "FSDP2": build(ranks)}
    fully_shard(models["FSDP2"], mesh=dist.init_device_mesh("cpu", (ranks,)))
    channel, times = channel_of(range(ranks)), {key: [] for key in models}
    weights = {key: list(model.parameters()) for key, model in models.items()}
    averages = {key: [weight.detach().clone() for weight in weights[key]] for key in models}
    for _ in range(steps):
        for key in models:
            start = time.process_time()
            with torch.no_grad():
                UPDATES[name](averages[key], weights[key])
            if key == "ours":
                channel.exchange(0, lambda: "begin the next forward")
            times[key].append(time.process_time() - start)
    return {key: statistics.median(times[key]) * 1000 for key in models}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    run = functools.partial(harness.run, measure, 1, options.ranks, group=False)
    contenders = {name: functools.partial(run, name, options.steps) for name in UPDATES}
    results = harness.in_turns(contenders, options.repeats)
    harness.print_table(
        ("Update", "CPU ms", "FSDP2 ms", "÷ FSDP2"),
        ((name, r["ours"], r["FSDP2"], r["ours"] / r["FSDP2"]) for name, r in results.items()),
    )


if __name__ == "__main__":
    main()
