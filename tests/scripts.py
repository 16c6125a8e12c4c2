"""Running a script as the processes of a job, each to the real end of its interpreter."""

import contextlib
import ctypes
import os
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import psutil
import ranks
import torch

# What Triton's bindings print when a process that was forked with them imported exits.
_TRITONS_LEAKS = re.compile(r"(?s)nanobind: leaked.*?refleaks\.html\n?")


class Process:
    """Forked with torch imported. Tracebacks, exit handlers and exit codes are Python's own."""

    def __init__(self, script, *arguments, variables=(), device="cpu"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        line = [str(script), *map(str, arguments)]
        setting = line, {**os.environ, **dict(variables)}, os.getcwd(), device, self._log.name
        self._process = ranks.context.Process(target=_interpret, args=setting)
        self._process.start()

    def wait(self, seconds=120):
        """The exit code, or None if it is still running."""
        self._process.join(seconds)
        return self._process.exitcode

    @property
    def output(self):
        return _TRITONS_LEAKS.sub("", Path(self._log.name).read_text())

    def kill(self):
        """With all that it has started."""
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(self._process.pid) if self._process.is_alive() else None
            for process in [own, *own.children(recursive=True)] if own else ():
                process.kill()
        self._process.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def address():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}


def start(size, script, *arguments, variables=(), device="cpu"):
    """One process for each rank, with the variables that torchrun would set."""
    shared = {**address(), "WORLD_SIZE": str(size), **dict(variables)}
    own = ({**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size))
    return [Process(script, *arguments, variables=each, device=device) for each in own]


def torchrun(*arguments):
    """Torchrun's own agent. It starts its workers afresh, unless the arguments say to fork."""
    return Process("-m", "torch.distributed.run", *arguments)


def finish(processes, code=0, seconds=90):
    """Require this exit code of each process, and return what each has written."""
    deadline = time.monotonic() + seconds
    try:
        for process in processes:
            assert process.wait(deadline - time.monotonic()) == code, process.output
    finally:
        for process in processes:
            process.kill()
    return [process.output for process in processes]


def _interpret(line, variables, folder, device, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(variables, OMP_NUM_THREADS="1")
    os.chdir(folder)
    torch.set_num_threads(1)
    ranks.prepare_device(device)
    run, sys.argv[:] = ("run_module", line[1:]) if line[0] == "-m" else ("run_path", line)
    program = f"import runpy, sys; runpy.{run}(sys.argv[0], run_name='__main__')"
    program += "; import simulated_device; simulated_device.require_no_races()"
    has_failed = ctypes.pythonapi.PyRun_SimpleString(program.encode())
    ctypes.pythonapi.Py_Exit(int(bool(has_failed)))  # multiprocessing would skip the handlers
