"""Noticing ranks that the script of `shardtensor run` starts itself, without our DDP class."""

import contextlib
import os
import sys
import threading
from typing import Any

import psutil

from shardtensor.cli import rank
from shardtensor.errors import UsageError

_SECONDS_BETWEEN_LOOKS = 0.5
# Words on the command lines of processes that do get our DDP class, and on those of launchers.
_REACHED = "shardtensor", rank.MODULE, "--multiprocessing-fork"
_LAUNCHERS = "torchrun", "torch.distributed.run", "torch.distributed.launch"


class Watch(contextlib.AbstractContextManager["Watch"]):
    """Polls this process's children until its first DDP, unless a launcher has started it."""

    def __init__(self, script: str) -> None:
        self._script, self._process = os.path.basename(script), psutil.Process()
        self._is_over, self.has_seen_ranks = threading.Event(), False
        if "RANK" in os.environ:
            self._is_over.set()
        else:
            threading.Thread(target=self._watch, name="shardtensor children", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self._is_over.set()

    def require_all_reached(self) -> None:
        """Raise if a child rank lacks our DDP class. DDP would wait for it until the timeout."""
        if self._process.pid == os.getpid() and not self._is_over.is_set():
            self._is_over.set()
            if (message := self._look()) is not None:
                raise UsageError(message)

    def _watch(self) -> None:
        while not self._is_over.wait(_SECONDS_BETWEEN_LOOKS):
            if (message := self._look()) is not None:
                return print(f"shardtensor: warning: {message}", file=sys.stderr, flush=True)
        return None

    def _look(self) -> str | None:
        for child in self._process.children(recursive=True):
            with contextlib.suppress(psutil.Error):  # it has ended
                line = child.cmdline()
                words = set(map(os.path.basename, line))
                if line == self._process.cmdline() or not words.isdisjoint(_REACHED):
                    self.has_seen_ranks = True
                elif self._is_rank(child, words):
                    self.has_seen_ranks = True
                    return (
                        f"{self._script} has started ranks itself, which `shardtensor run` cannot "
                        f"reach, and so cannot shard:\n  {' '.join(line)}\nStart all ranks with "
                        "`torchrun ... -m shardtensor run`, or put `-m shardtensor run` into "
                        "that command."
                    )
        return None

    def _is_rank(self, child: Any, words: set[str]) -> bool:
        theirs, is_python = child.environ(), any(word.startswith("python") for word in words)
        differs = any(
            theirs.get(name, "") not in ("", "0", os.getenv(name))
            for name in ("RANK", "LOCAL_RANK")
        )
        return is_python and (differs or not words.isdisjoint({self._script, *_LAUNCHERS}))
