"""Real gloo processes that stay alive between tests."""

import atexit
import functools
import importlib
import inspect
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "transformers.trainer",
        "pytest",
        "s3fs",
        "shardtensor",
    ]
)
_worlds = {}


class RankFailure(AssertionError):
    pass


class World:
    def __init__(self, size, hash_seeds=()):
        """With `hash_seeds`, ranks start afresh and order sets of strings differently."""
        context = multiprocessing.get_context("spawn") if hash_seeds else _context
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            process = context.Process(target=_serve, args=(rank, size, self.folder.name, theirs))
            with mock.patch.dict(
                os.environ, {"PYTHONHASHSEED": str(hash_seeds[rank])} if hash_seeds else {}
            ):
                process.start()
            theirs.close()
            self.pipes.append(ours)
            self.processes.append(process)

    def outcomes(self, function, *args, timeout=240, patience=None, **kwargs):
        """Call a module's function on every rank. Returns "ok", "failed" or "died", and a value."""
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, args, kwargs))
        results, deadline = {}, time.monotonic() + timeout
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(deadline - time.monotonic(), 0))
            if not ready:
                break
            try:
                results[ready[0]] = ready[0].recv()
            except (EOFError, ConnectionError):
                results[ready[0]] = "died", None
            if patience is not None and results[ready[0]][0] != "ok":
                deadline = min(deadline, time.monotonic() + patience)
        return [results.get(pipe, ("hung", None)) for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run(size, function, *args, **kwargs):
    """Call `function` on each rank of a lasting world, and return the ranks' results."""
    if size not in _worlds:
        _worlds[size] = World(size)
    outcomes = _worlds[size].outcomes(function, *args, patience=2, **kwargs)
    if any(status != "ok" for status, _ in outcomes):
        _worlds.pop(size).close()  # its ranks may be out of step
        reports = {
            value or status: rank for rank, (status, value) in enumerate(outcomes) if status != "ok"
        }
        raise RankFailure("\n".join(f"rank {rank}: {report}" for report, rank in reports.items()))
    return [value for _, value in outcomes]


def run_doomed(size, function, *args, hash_seeds=(), **kwargs):
    """Call `function` in a world of its own, which it may break. Returns each rank's outcome."""
    world = World(size, hash_seeds)
    try:
        return world.outcomes(function, *args, timeout=240, **kwargs)
    finally:
        world.close()


def run_afresh(size, function, *args, **kwargs):
    """`run` in a world of its own, as for a library that keeps state for the life of a process."""
    outcomes = run_doomed(size, function, *args, patience=5, **kwargs)
    for rank, (status, report) in enumerate(outcomes):
        if status != "ok" and (report or all(other != "failed" for other, _ in outcomes)):
            raise RankFailure(f"rank {rank}: {report or status}")
    return [value for _, value in outcomes]


def on_ranks(*sizes):
    """Make a test's body run on every rank, once for each of these world sizes."""

    def decorate(body):
        @functools.wraps(body)
        def test(world_size, **kwargs):
            run(world_size, body, **kwargs)

        size = inspect.Parameter("world_size", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([size, *inspect.signature(body).parameters.values()])
        test.body = body
        return pytest.mark.parametrize("world_size", sizes)(test)

    return decorate


def _serve(rank, size, folder, pipe):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size)
    )
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    torch.set_num_threads(1)
    address, limit = Path(folder, "store").as_uri(), timedelta(seconds=120)
    dist.init_process_group("gloo", address, limit, size, rank)
    while True:
        module, name, args, kwargs = pipe.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            torch.manual_seed(0)
            pipe.send(("ok", getattr(function, "body", function)(*args, **kwargs)))
        except BaseException:
            pipe.send(("failed", traceback.format_exc()))


@atexit.register
def close_worlds():
    while _worlds:
        _worlds.popitem()[1].close()
