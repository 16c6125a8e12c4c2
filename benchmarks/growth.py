"""How construction grows with the parameters, the tensors and the ranks; and lazy builds."""

import argparse
import functools

import construction
import harness
import torch
from torch import nn

import shardtensor
from shardtensor import internals
from shardtensor.cli.measure import measured


def build_as_first_of(ranks: int, size: str, lazy: bool) -> harness.Figures:
    internals.start_fake_process_group(ranks)
    construction.warm_up(construction.ours)
    config = harness.llama_config(size)
    with measured() as cost, shardtensor.init(lazy=lazy):
        model = construction.plain(config)
    return {**harness.figures_of(cost), "tensors": len(list(model.parameters()))}


def build_from_a_factory() -> harness.Figures:
    internals.start_fake_process_group(8)
    with measured() as cost, shardtensor.init():
        model = nn.ParameterList([nn.Parameter(torch.randn(32768, 4096) * 0.02)])
    return {**harness.figures_of(cost), "tensors": len(model)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    cases = [(2, size, False) for size in ("40M", "40M, thin", "400M")]
    cases += [*((ranks, "400M", False) for ranks in (8, 64, 512)), (64, "70B", True)]
    contenders = {
        (f"Llama {size}{', lazy' * lazy}", ranks): functools.partial(
            harness.run, build_as_first_of, 1, ranks, size, lazy, group=False
        )
        for ranks, size, lazy in cases
    }
    contenders["512 MiB of randn(...) * 0.02", 8] = functools.partial(
        harness.run, build_from_a_factory, 1, group=False
    )
    results = harness.in_turns(contenders, parser.parse_args().repeats)
    harness.print_table(
        ("Model", "Tensors", "Ranks", "CPU s", "Peak MiB"),
        (
            (name, int(f["tensors"]), ranks, f["cpu"], f["peak"])
            for (name, ranks), f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
