"""Microseconds for one operator on a small tensor: plain, shardtensor and DTensor."""

import timeit

import harness
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import shardtensor

STATEMENTS = (
    "a.view(-1)",
    "a[1:]",
    "a.t()",
    "a.detach()",
    "a.add_(1.0)",
    "a.add_(b)",
    "a.zero_()",
    "a.clamp_(0, 1)",
    "a.tanh_()",
    "a * 2.0",
    "a + b",
    "a.clone()",
    "a.to(torch.half)",
    "torch.zeros_like(a)",
    "a.shape",
)
KINDS = ("plain", "shardtensor", "DTensor")


def measure() -> harness.Figures:
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    makers = (
        torch.clone,
        shardtensor.shard,
        lambda tensor: distribute_tensor(tensor, mesh, [Shard(0)]),
    )
    scopes = {
        kind: {"torch": torch, **{name: make(torch.ones(8, 8)) for name in "ab"}}
        for kind, make in zip(KINDS, makers, strict=True)
    }
    best: harness.Figures = {}
    for _ in range(15):
        for statement in STATEMENTS:
            for kind, scope in scopes.items():
                micros = timeit.timeit(statement, globals=scope, number=1000) * 1000
                best[f"{kind} {statement}"] = min(micros, best.get(f"{kind} {statement}", micros))
    return best


def main() -> None:
    best = harness.run(measure, 2)
    rows = [
        (statement, *(best[f"{kind} {statement}"] for kind in KINDS)) for statement in STATEMENTS
    ]
    harness.print_table(
        ("Operator", *KINDS, "Ours ÷ DTensor"), ((*row, row[2] / row[3]) for row in rows)
    )


if __name__ == "__main__":
    main()
