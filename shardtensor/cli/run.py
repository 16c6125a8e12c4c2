"""`shardtensor run`: a script, with our `DistributedDataParallel` in the place of torch's."""

import argparse
import os
import runpy
import sys

import torch

from shardtensor.comm import leaving, world
from shardtensor.comm.trace import format_bytes
from shardtensor.errors import UsageError
from shardtensor.interop import ddp
from shardtensor.tensor.base import Sharded


def check(options: argparse.Namespace) -> None:
    if not (command := options.command_line):
        raise UsageError("Name a script, or with -m a module: shardtensor run train.py ...")
    if not (options.is_module or os.path.exists(command[0])):
        raise UsageError(f"There is no script {command[0]!r}. For a module, use -m.")


def run(options: argparse.Namespace) -> int:
    command = options.command_line
    made: list[None] = []

    def report(model: ddp.DistributedDataParallel) -> None:
        made.append(None)
        if world.rank() == 0:
            print(f"shardtensor: {_describe(model.module)}", file=sys.stderr, flush=True)

    ddp.DistributedDataParallel._on_made.append(report)
    ddp.DistributedDataParallel._defaults["keep_gathered"] = options.keep_gathered
    ddp.DistributedDataParallel._defaults["whole_gradients"] = options.whole_gradients
    if options.offload:
        from torch.distributed.fsdp import CPUOffloadPolicy

        ddp.DistributedDataParallel._defaults["offload"] = CPUOffloadPolicy()
    for namespace in (torch.nn.parallel, torch.nn.parallel.distributed):
        vars(namespace)["DistributedDataParallel"] = ddp.DistributedDataParallel
    sys.argv = [command[0], *options.from_launcher, *command[1:]]
    sys.path[0] = os.getcwd() if options.is_module else os.path.dirname(os.path.abspath(command[0]))
    try:
        if options.is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            leaving.has_failed = True
            raise
    if not made:
        _warn(command[0])
    return 0


def _describe(module: torch.nn.Module) -> str:
    parameters = list(module.parameters())
    stores = {p._store for p in parameters if isinstance(p, Sharded)}
    plain = sum(p.nbytes for p in parameters if not isinstance(p, Sharded))
    whole = plain + sum(store.numel * store.dtype.itemsize for store in stores)
    own = plain + sum((store.stop - store.start) * store.dtype.itemsize for store in stores)
    ranks = max((store.sharding.shards for store in stores), default=1)
    return (
        f"sharded {type(module).__name__} over {ranks} rank{'s' * (ranks > 1)}. Rank 0 holds "
        f"{format_bytes(own)} of its {format_bytes(whole)} of parameters."
    )


def _warn(script: str) -> None:
    if os.getenv("RANK", "0") == "0":
        print(
            f"shardtensor: warning: {script} has made no DistributedDataParallel in this process, "
            "so nothing was sharded. Start it with `torchrun ... -m shardtensor run`. In processes "
            "that the script starts itself, use shardtensor.DistributedDataParallel.",
            file=sys.stderr,
        )
