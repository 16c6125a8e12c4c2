"""Running the script of `shardtensor run` in one process.

Lightning and `torch.multiprocessing` start further ranks from the module that `__main__.__spec__`
names. So the script gets a spec that names our module `started_rank`. That reads the job from an
environment variable, and runs the script in the same way as here.
"""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardtensor.comm import leaving, world
from shardtensor.comm.trace import format_bytes
from shardtensor.construct import deferral
from shardtensor.interop import ddp, ddp_sharding
from shardtensor.tensor.base import Sharded

MODULE = "shardtensor.cli.started_rank"
# The options that become the DDP class's defaults.
DEFAULTS = "keep_gathered", "offload", "precision", "shard_group", "whole_gradients"
_VARIABLE = "SHARDTENSOR_RUN"

# Holds `deferral.deferring()` open for the life of the process, since a spawned rank builds its
# model after the script has been imported.
_deferral = contextlib.ExitStack()


class _Spec(importlib.machinery.ModuleSpec):
    """A spec with our module's name but the script's `parent`, so that relative imports work."""

    parent = ""


class Job(NamedTuple):
    script: str
    is_module: bool
    builds_whole: bool
    defaults: dict[str, Any]

    @staticmethod
    def of_parent() -> "Job":
        return Job(*json.loads(os.environ[_VARIABLE]))

    def tell_children(self) -> None:
        os.environ[_VARIABLE] = json.dumps(self)

    def start(self, name: str, before_ddp: Callable[[], None]) -> tuple[dict[str, Any], bool]:
        """Run the script as the module `name`. Returns its globals, and whether it made a DDP."""
        made: list[None] = []
        ddp.DistributedDataParallel._before_made.append(before_ddp)
        ddp.DistributedDataParallel._on_made += lambda _: made.append(None), _report
        for option, value in self.defaults.items():
            setattr(ddp_sharding.Defaults, option, value)
        for namespace in (torch.nn.parallel, torch.nn.parallel.distributed):
            vars(namespace)["DistributedDataParallel"] = ddp.DistributedDataParallel
        if not self.builds_whole:
            _deferral.enter_context(deferral.deferring())
        main = sys.modules[name] = types.ModuleType(name)
        try:
            if (code := self._prepare(main)) is not None:
                exec(code, vars(main))
        except SystemExit as end:
            if end.code:
                leaving.has_failed = True
                raise
        return vars(main), bool(made)

    def _prepare(self, main: Any) -> types.CodeType | None:
        """Set up `main` and `sys` as Python would. Returns the script's code, if it is to run."""
        is_first = main.__name__ == "__main__"
        is_package = not self.is_module and os.path.isdir(self.script)
        if is_first:
            folder = self.script if is_package else os.path.dirname(os.path.realpath(self.script))
            sys.path[0] = os.getcwd() if self.is_module else folder
        if self.is_module:
            found = _find_module(self.script)
        else:
            file = os.path.join(self.script, "__main__.py") if is_package else self.script
            found = importlib.machinery.ModuleSpec(
                "", importlib.machinery.SourceFileLoader("", file), origin=file
            )
        main.__spec__ = _Spec(MODULE, found.loader, origin=found.origin)
        main.__file__, main.__loader__ = found.origin, found.loader
        main.__spec__.parent = main.__package__ = found.parent
        if is_first and self.is_module:
            sys.argv[0] = found.origin
        if not is_first and (is_package or found.name.endswith(".__main__")):
            return None  # multiprocessing does not import those again
        if self.is_module:
            return found.loader.get_code(found.name)
        return compile(found.loader.get_data(file), file, "exec", dont_inherit=True)


def _find_module(name: str) -> Any:
    found = importlib.util.find_spec(name)
    if found is not None and found.submodule_search_locations is not None:
        found = importlib.util.find_spec(f"{name}.__main__")
    if found is None:
        raise ImportError(f"There is no module {name} that can be run.")
    return found


def _report(model: ddp.DistributedDataParallel) -> None:
    parameters = list(model.module.parameters())
    stores = {p._store for p in parameters if isinstance(p, Sharded)}
    plain = sum(p.nbytes for p in parameters if not isinstance(p, Sharded))
    whole = plain + sum(store.numel * store.dtype.itemsize for store in stores)
    own = plain + sum((store.stop - store.start) * store.dtype.itemsize for store in stores)
    ranks = max((store.sharding.shards for store in stores), default=1)
    if world.rank() == 0:
        print(
            f"shardtensor: sharded {type(model.module).__name__} over {ranks} "
            f"rank{'s' * (ranks > 1)}. Rank 0 holds {format_bytes(own)} of its "
            f"{format_bytes(whole)} of parameters.",
            file=sys.stderr,
            flush=True,
        )
