"""`shardtensor run`: a script, with our `DistributedDataParallel` in the place of torch's."""

import argparse
import os
import sys

from shardtensor.cli import children, rank
from shardtensor.errors import UsageError


def check(options: argparse.Namespace) -> None:
    if not (command := options.command_line):
        raise UsageError("Name a script, or with -m a module: shardtensor run train.py ...")
    if not (options.is_module or os.path.exists(command[0])):
        raise UsageError(f"There is no script {command[0]!r}. For a module, use -m.")


def run(options: argparse.Namespace) -> int:
    script, *arguments = options.command_line
    job = rank.Job(
        script if options.is_module else os.path.abspath(script),
        options.is_module,
        options.build_whole,
        {name: getattr(options, name) for name in rank.DEFAULTS},
    )
    sys.argv = [script, *options.from_launcher, *arguments]
    job.tell_children()
    with children.Watch(script) as watch:
        _, made = job.start("__main__", watch.require_all_reached)
    if not (made or watch.has_seen_ranks) and os.getenv("RANK", "0") == "0":
        print(
            f"shardtensor: warning: {script} has made no DistributedDataParallel in this process, "
            "so nothing was sharded. Start it with `torchrun ... -m shardtensor run`.",
            file=sys.stderr,
        )
    return 0
