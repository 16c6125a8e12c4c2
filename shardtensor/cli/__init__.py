"""The command line: `shardtensor run`, `check`, `plan`, `export` and `inspect`."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from shardtensor import __version__
from shardtensor.cli import check, export, inspect, plan, run
from shardtensor.cli.models import DTYPES
from shardtensor.errors import CheckpointError, UsageError
from shardtensor.training.budget import parse_size

_PRECISIONS = "bfloat16", "float16"
_PRECISION_HELP = "gather and compute in this, and reduce in float32"
_MODEL_HELP = (
    "a Hugging Face model id or model type, a folder or config.json, or module:function or "
    "file.py:function; no weights are downloaded"
)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 for success, 1 for a mismatch, damage or too large a model, 2 for bad input."""
    options = _parser().parse_args(argv)
    try:
        if options.command is not run.run:
            return options.command(options)
        run.check(options)
    except (UsageError, CheckpointError) as error:
        if os.getenv("RANK", "0") == "0":
            print(f"shardtensor: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return run.run(options)  # outside `try`, so that the script's errors pass through


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardtensor", description="Build PyTorch models sharded."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    # DeepSpeed's launcher and torch.distributed.launch put this first. `run` passes it on.
    for spelling in ("--local_rank", "--local-rank"):
        parser.add_argument(
            spelling,
            dest="from_launcher",
            type=f"{spelling}={{}}".format,
            action="append",
            default=[],
            help=argparse.SUPPRESS,
        )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    runner = commands.add_parser(
        "run",
        help="run a DDP script with its model sharded",
        description="Run a script with shardtensor's DistributedDataParallel in the place of "
        "torch's. Start it as `torchrun ... -m shardtensor run SCRIPT ...`.",
    )
    runner.set_defaults(command=run.run)
    runner.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    _add_memory_options(runner)
    runner.add_argument(
        "--whole-gradients",
        action="store_true",
        help="under no_sync(), keep each rank's own gradients, whole, as DDP does",
    )
    runner.add_argument(
        "--build-whole",
        action="store_true",
        help="let each rank build all of the model, and leave its copies whole",
    )
    runner.add_argument("--precision", choices=_PRECISIONS, help=_PRECISION_HELP)
    runner.add_argument(
        "--shard-group",
        type=_positive,
        metavar="N",
        help="shard within groups of N ranks, and replicate across them (HSDP)",
    )
    runner.add_argument(
        "command_line", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="with its arguments"
    )
    checker = commands.add_parser(
        "check",
        help="build a model plain and sharded, and compare the two",
        description="Build MODEL in one process and sharded, from one seed, and compare them bit "
        "for bit. Exits with 0 if they match, 1 if they do not, and 2 if MODEL cannot be built.",
    )
    planner = commands.add_parser(
        "plan",
        help="show the memory that each rank would need",
        description="Show the peak memory of a rank in a training step of MODEL, and the "
        "initialisers that would gather. Runs in one process and allocates no weights. With --fit, "
        "exits with 1 if no number of ranks is enough.",
    )
    for command, action in ((checker, check.run), (planner, plan.run)):
        command.set_defaults(command=action)
        command.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
        command.add_argument("--dtype", choices=DTYPES, default="float32", help="default: float32")
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument(
            "--trust-remote-code", action="store_true", help="run code that comes with the model"
        )
    _add_plan_options(planner)
    checker.add_argument(
        "--ranks",
        type=_positive,
        metavar="N",
        help="the number of ranks (default: 2, or torchrun's)",
    )
    checker.add_argument(
        "--tp",
        type=_positive,
        metavar="N",
        help="use the model's tensor-parallel plan on N ranks, with FSDP2 over it",
    )
    checker.add_argument("--seed", type=int, default=0, help="default: 0")
    checker.add_argument("--device", default="cpu", help="a type, such as cuda (default: cpu)")
    exporter = commands.add_parser(
        "export",
        help="write a checkpoint's model as safetensors",
        description="Write the model in CHECKPOINT to FOLDER as safetensors. Runs in one process, "
        "and holds about one tensor at a time.",
    )
    exporter.set_defaults(command=export.run)
    exporter.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or URL from save()")
    exporter.add_argument("folder", metavar="FOLDER", help="a local folder")
    exporter.add_argument("--dtype", choices=DTYPES, help="cast floating tensors to this")
    exporter.add_argument(
        "--max-shard-size",
        type=_size,
        default="5GB",
        metavar="SIZE",
        help="of a file (default: 5GB)",
    )
    inspector = commands.add_parser(
        "inspect",
        help="show what a checkpoint holds, and verify it",
        description="List what CHECKPOINT holds, and verify its checksums a few MiB at a time. "
        "Exits with 0 if it is whole, 1 if it is damaged, and 2 if there is none or it cannot be "
        "read.",
    )
    inspector.set_defaults(command=inspect.run)
    inspector.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder or URL from save()")
    inspector.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def _add_plan_options(planner: argparse.ArgumentParser) -> None:
    world = planner.add_mutually_exclusive_group(required=True)
    world.add_argument("--ranks", type=_positive, metavar="N", help="the number of ranks")
    world.add_argument(
        "--fit",
        type=_size,
        metavar="SIZE",
        help="find the fewest ranks that need at most this each",
    )
    step = planner.add_argument_group("the step")
    step.add_argument("--batch", type=_positive, metavar="N", help="on each rank (default: 1)")
    step.add_argument(
        "--tokens", type=_positive, metavar="N", help="in a sequence (default: up to 2048)"
    )
    step.add_argument(
        "--input-shape",
        type=_shape,
        metavar="SHAPE",
        help="of one sample of a vision or speech model, such as 3x224x224",
    )
    step.add_argument("--precision", choices=_PRECISIONS, help=_PRECISION_HELP)
    step.add_argument(
        "--lora", type=_positive, metavar="RANK", help="train only adapters on the linear layers"
    )
    step.add_argument("--bits", type=int, choices=(4, 8), help="quantise those layers' weights")
    _add_memory_options(step)
    step.add_argument("--recompute", action="store_true", help="recompute each block in backward")
    step.add_argument(
        "--accumulate", action="store_true", help="keep the gradients of an earlier batch"
    )
    step.add_argument(
        "--optimizer",
        choices=("fused", "foreach"),
        help="which AdamW (default: fused, as in Trainer; torch's own default is foreach)",
    )


def _add_memory_options(parser: Any) -> None:
    parser.add_argument(
        "--keep-gathered",
        type=_size,
        metavar="SIZE",
        help="keep this much of the gathered units until they are written",
    )
    parser.add_argument(
        "--offload",
        action="store_true",
        help="keep shards, gradients and the optimizer's state in host memory",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"[x,\s]+", text.lower().strip(" ()[]"))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 3x224x224")
    return tuple(map(int, sizes))


def _size(text: str) -> int:
    if not (size := parse_size(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 80GiB")
    return size
