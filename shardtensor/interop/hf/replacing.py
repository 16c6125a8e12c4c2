"""Replacing the files of a model folder, so that a save that fails leaves the earlier ones."""

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from shardtensor.checkpoint import together
from shardtensor.checkpoint.locations import sync_folder
from shardtensor.comm import world

_EARLIER = ".shardtensor-earlier"
_INTACT = "Any earlier model there is intact."


@contextlib.contextmanager
def replacing(folder: Path, stale: str | None) -> Iterator[tuple[Path, Callable[..., Any]]]:
    """Yield a staging folder, whose files move to `folder` if all goes well, and `attempt`.

    `attempt(function, *args)` calls the function on rank 0 only. An error is raised at the end of
    the block, since the other ranks are still sending tensors. Files whose names match `stale` are
    removed.
    """
    action = f"save to {folder}"
    errors: list[Exception] = []

    def attempt(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs) if world.rank() == 0 and not errors else None
        except Exception as error:
            errors.append(error)

    with together.staging(folder, action, _INTACT) as staging:
        yield staging, attempt
        with together.on_all_ranks(action, _INTACT):
            if errors:
                raise errors[0]
        restored = f"Earlier files are back in place, except for any left in {folder / _EARLIER}."
        with together.on_all_ranks(action, restored):
            if world.rank() == 0:
                _move_in(staging, folder, stale)


def _move_in(staging: Path, folder: Path, stale: str | None) -> None:
    aside = folder / _EARLIER
    files = (file.relative_to(staging) for file in staging.rglob("*") if file.is_file())
    new = sorted(files, key=lambda name: name.suffix == ".json")
    old = [Path(name) for name in os.listdir(folder) if stale and re.fullmatch(stale, name)]
    undo: list[tuple[Path, Path]] = []

    def move(name: Path, source: Path, target: Path, how: Callable[..., None] = os.replace) -> None:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        how(source / name, target / name)
        undo.append((target / name, source / name))

    try:
        # Move old multi-file weights away first. A crash then leaves no model, and never a mixture
        # of two.
        for name in old:
            if name not in new or "-of-" in name.name:
                move(name, folder, aside)
        for name in new:
            if (folder / name).is_file():
                move(name, folder, aside, _link_or_move)
            move(name, staging, folder)
    except BaseException:
        for source, target in reversed(undo):
            os.replace(source, target)
        shutil.rmtree(aside, ignore_errors=True)
        raise
    sync_folder(folder)
    for leftover in (aside, staging):
        shutil.rmtree(leftover, ignore_errors=True)


def _link_or_move(source: Path, target: Path) -> None:
    """Prefer a hard link, with which `source` names a complete file at every moment."""
    try:
        os.link(source, target)
    except OSError:
        os.replace(source, target)
