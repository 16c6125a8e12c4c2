"""`shardtensor check`: starting the ranks, and ending with their report."""

import argparse
import json
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from shardtensor.cli import compare, display
from shardtensor.cli.models import ModelError, output_to_stderr
from shardtensor.comm.groups import default_backend


def run(options: argparse.Namespace) -> int:
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        report = _as_one_rank(options)
        if os.environ["RANK"] != "0":
            if "error" in report:
                print(report["error"].splitlines()[0], file=sys.stderr)
            return 0  # on a failure the launcher would kill rank 0 before it has printed
    else:
        with display.progress() as show:
            report = _launch(options, options.ranks or 2, show)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        display.check_report(report)
    return 0 if report["match"] else 1


def _as_one_rank(options: argparse.Namespace) -> dict[str, Any]:
    size = int(os.environ["WORLD_SIZE"])
    if options.ranks not in (None, size):
        raise ModelError(f"--ranks is {options.ranks}, but the launcher has started {size}.")
    is_first = os.environ["RANK"] == "0"
    with output_to_stderr():
        return compare.check(
            options, lambda text: print(text, file=sys.stderr) if is_first else None
        )


def _launch(options: argparse.Namespace, ranks: int, show: Any) -> dict[str, Any]:
    show(f"Starting {ranks} rank{'s' * (ranks > 1)}")
    context = multiprocessing.get_context("spawn")
    processes, pipes = [], {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(ranks):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(
                    context.Process(target=_work, args=(options, rank, ranks, folder, theirs))
                )
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            while True:
                pipe: Any = multiprocessing.connection.wait(list(pipes))[0]
                try:
                    kind, content = pipe.recv()
                except EOFError:
                    reason = f"Rank {pipes[pipe]} died, perhaps for lack of memory."
                    return compare.failure(options, ranks, reason)
                if kind == "progress":
                    show(content)
                elif kind == "bad model":
                    raise ModelError(content)
                elif pipes.pop(pipe) == 0 or "error" in content:
                    return content
        finally:
            for process in processes:
                process.kill()
                process.join()


def _work(options: argparse.Namespace, rank: int, ranks: int, folder: str, pipe: Any) -> None:
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(max(torch.get_num_threads() // ranks, 1))
    try:
        with output_to_stderr():
            backend = default_backend(torch.device("cpu"))
            store = dist.FileStore(os.path.join(folder, "store"), ranks)
            dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
            report = compare.check(
                options, lambda text: None if rank else pipe.send(("progress", text))
            )
        pipe.send(("report", report))
    except ModelError as error:
        pipe.send(("bad model", str(error)))
    except KeyboardInterrupt:
        return
    # Wait for the parent to end this process. Exiting now would look like a second failure to the
    # other ranks.
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
