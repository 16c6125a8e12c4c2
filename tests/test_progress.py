"""Progress shows on the first rank's terminal when a job is long, and at no other time."""

import contextlib
import io
import os
import sys
import threading
from unittest import mock

import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import build_twins, mlp

import shardtensor
from shardtensor import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@contextlib.contextmanager
def watching(stream, is_long=True):
    """A long job outlasts the timer, whatever the machine's speed."""
    with (
        contextlib.redirect_stderr(stream),
        mock.patch.dict(os.environ, TERM="xterm", COLUMNS="300"),
        mock.patch.object(progress, "QUIET_SECONDS", 0 if is_long else 1000),
        mock.patch.object(threading.Timer, "cancel") if is_long else contextlib.nullcontext(),
    ):
        yield stream


@on_ranks(2)
def test_saves_and_loads_show_progress_only_where_someone_waits(tmp_path):
    model, _ = build_twins(mlp)
    for kind, is_long in ((Terminal, True), (Terminal, False), (io.StringIO, True)):
        for title, job in {"Saving": shardtensor.save, "Loading": shardtensor.load}.items():
            with watching(kind(), is_long) as stream:
                job(model, tmp_path / "[bold]")
            if kind is Terminal and is_long and dist.get_rank() == 0:
                assert f"{title} {tmp_path}/[bold]" in stream.getvalue()
            else:
                assert stream.getvalue() == ""


@on_ranks(2)
def test_a_build_shows_progress_while_its_constructor_fills_weights():
    with watching(Terminal()) as stream, shardtensor.init():
        nn.init.trunc_normal_(nn.Linear(64, 8).weight)
    assert ("/? " in stream.getvalue()) == (dist.get_rank() == 0)  # the last bar has a total


def test_the_outermost_bar_counts_and_leaves_the_streams_alone():
    stdout = sys.stdout
    with watching(Terminal()) as stream:
        with progress.progress("outer \x1b[2J", 2048) as advance, progress.progress("inner"):
            advance(2048)
        with contextlib.suppress(KeyError), progress.progress("no total"):
            raise KeyError
        with progress.progress("after an error"):
            assert sys.stdout is stdout
    said = stream.getvalue()
    assert r"outer \x1b[2J" in said and "2.0/2.0 KiB" in said and "inner" not in said
    assert "no total" in said and "after an error" in said
