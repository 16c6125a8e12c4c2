"""Moving 32 MiB over gloo: sends straight into place, beside gloo's own collectives."""

import argparse
import functools
import statistics
import time

import harness
import torch
import torch.distributed as dist

from shardtensor import layout
from shardtensor.comm import transport
from shardtensor.comm.channel import channel_of
from shardtensor.comm.collectives import Plan

TENSORS, ROWS, ROW = 8, 1024, 1024


def measure(uses_sends: bool) -> harness.Figures:
    transport.MOST_DIRECT_PEERS = dist.get_world_size() * uses_sends
    channel = channel_of(range(dist.get_world_size()))
    cuts = layout.chunk_cuts(ROWS, channel.size, ROW)
    plan = Plan(channel, [cuts] * TENSORS, torch.float32, torch.device("cpu"))
    buffer, wholes = torch.zeros(plan.numel), list(torch.ones(TENSORS, cuts.numel))
    parts = [whole[slice(*cuts.span(channel.index))] for whole in wholes]
    jobs = {
        "gather": lambda: plan.gather(buffer, parts, str)(),
        "sum": lambda: plan.sum(wholes, str)(),
    }
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for name, job in list(jobs.items()) * 7:
        dist.barrier()
        start = time.perf_counter()
        job()
        times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seen) * 1000 for name, seen in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    contenders = {
        (ranks, sends): functools.partial(harness.run, measure, ranks, sends)
        for ranks in options.ranks
        for sends in (True, False)
    }
    results = harness.in_turns(contenders, options.repeats)
    harness.print_table(
        ("Ranks", "Gather, sends ÷ collective", "Sum, sends ÷ collective"),
        (
            (n, *(results[n, True][job] / results[n, False][job] for job in ("gather", "sum")))
            for n in options.ranks
        ),
    )


if __name__ == "__main__":
    main()
