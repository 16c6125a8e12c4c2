"""A save: collecting the state, writing each rank's file, and committing them together."""

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardtensor.checkpoint import (
    background,
    commit,
    copies,
    metadata,
    optimizers,
    parts,
    together,
    values,
)
from shardtensor.checkpoint.background import INTACT
from shardtensor.checkpoint.copies import Entry
from shardtensor.checkpoint.locations import Folder
from shardtensor.checkpoint.names import items_of
from shardtensor.checkpoint.values import KeyPath
from shardtensor.checkpoint.writer import State, Writer, Written, tensor_bytes
from shardtensor.comm import world
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import channel_of
from shardtensor.construct.names import named_tensors
from shardtensor.construct.placements import mesh_of
from shardtensor.errors import CheckpointError, RankLostError
from shardtensor.layout import Window
from shardtensor.progress import progress
from shardtensor.tensor import queue
from shardtensor.tensor.rng_sync import generators_for
from shardtensor.tensor.sharded_tensor import ShardedTensor

OTHERS = ("others",)


@queue.together()
def save(
    stages: list[nn.Module],
    folder: Folder,
    optimizers: list[Optimizer],
    extra: Any,
    *,
    weights: Mapping[str, Any] | None = None,
    others: Mapping[str, Any] | None = None,
) -> None:
    """Save a checkpoint.

    `weights`, if given, is saved in place of the model's state dict. `others` is further nested
    state, which `loading.read` returns.
    """
    job = _Save(stages, folder, optimizers, extra, weights, others or {})
    with progress(f"Saving {folder}", tensor_bytes(job.state)) as advance:
        job.finish(lambda: job.writer.write(job.state, advance))
    background.note_saved(stages)


@queue.together()
def async_save(
    stages: list[nn.Module], folder: Folder, optimizers: list[Optimizer], extra: Any
) -> futures.Future[None]:
    job = _Save(stages, folder, optimizers, extra, None, {})
    staged: futures.Future[Callable[[], Written]] = futures.Future()
    try:
        group = job.channel.spare_host_group(lambda: "save") if job.channel else None
        staged.set_result(job.writer.start(job.state, group))
    except Exception as error:  # the other ranks go on, and learn of it through the future
        staged.set_exception(error)
    job.state.clear()

    return background.start(lambda: job.finish(lambda: staged.result()()), job.writer, stages)


def random_path() -> KeyPath:
    return "random", f"rank{world.rank()}of{world.size()}"


def generators_of(stages: list[nn.Module]) -> list[torch.Generator]:
    devices = (parameter.device for stage in stages for parameter in stage.parameters())
    cpu = torch.device("cpu")
    return generators_for(next((device for device in devices if device != cpu), cpu))


class _Save:
    """One save. Only the constructor reads the model, so `finish` may run on any thread."""

    def __init__(
        self,
        stages: list[nn.Module],
        folder: Folder,
        chosen: list[Optimizer],
        extra: Any,
        weights: Mapping[str, Any] | None,
        others: Mapping[str, Any],
    ) -> None:
        background.wait()
        self._folder, self._action, self._rank = folder, f"save to {folder}", world.rank()
        together.meet("save a checkpoint")
        everyone = range(world.size())
        self.channel = channel_of(everyone, for_files=True) if dist.is_initialized() else None
        # Maps each further name of a tied weight to its first name.
        self._ties: dict[str, str] = {}
        entries, self._first_meshes = copies.share_out(
            self._collect(stages, chosen, weights, others)
        )
        names = (n for s in stages for n, t in named_tensors(s) if isinstance(t, nn.Parameter))
        differing = {name for name in names if f"model.{name}" in self._first_meshes}
        self._differing_parameters, self._ties = together.merge(
            self._action, (differing, self._ties), lambda a, b: (a[0] | b[0], b[1] | a[1])
        )
        with together.on_all_ranks(self._action, INTACT):
            packed = None if extra is None else values.pack(extra, "`extra`")
            own = {(*random_path(), g.device.type): g.get_state() for g in generators_of(stages)}
            if packed is not None and self._rank == 0:
                own["extra",] = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
            for path, tensor in own.items():
                entries[values.key_of(path)] = Entry(path, parts.to_write("", tensor), "")
        self.state: State = {key: entry.value for key, entry in entries.items()}
        self._id = self._on_first_rank([], lambda _: commit.begin(folder))
        paths = {key: entry.path for key, entry in entries.items()}
        self.writer = Writer(folder, commit.data_file(self._rank, self._id), paths)

    def finish(self, write: Callable[[], Written]) -> None:
        failure = None
        try:
            outcome: Any = pickle.dumps(write())
        except Exception as error:
            failure, outcome = error, together.describe(error)
        try:
            self._on_first_rank([outcome], self._commit, failure)
        except RankLostError:
            self._clear_away()
            raise

    def _collect(
        self,
        stages: list[nn.Module],
        chosen: list[Optimizer],
        weights: Mapping[str, Any] | None,
        others: Mapping[str, Any],
    ) -> dict[str, Entry]:
        leaves, first_names = _Leaves(), dict[Any, str]()
        with together.on_all_ranks(self._action, INTACT):
            for item in {i.name: i for i in items_of(stages, weights)}.values():
                is_bare = parts.is_dense(item.value) and not item.is_extra_state
                leaves.add_nested(("model", item.name), item.value, is_bare=is_bare)
                first = first_names.setdefault(_place_of(item.value), item.name)
                if is_bare and first != item.name:
                    self._ties[item.name] = first
            states, groups, rest = optimizers.state_of(optimizers.name(stages, chosen))
            roots = {("optimizer", "state"): states, ("optimizer", "others"): rest, OTHERS: others}
            for root, by_name in roots.items():
                for name, state in by_name.items():
                    leaves.add_nested((*root, name), state)
        for position, group in enumerate(optimizers.groups_of_all_ranks(groups)):
            if group:
                leaves.add_nested(("optimizer", "param_groups", position), group)
        with together.on_all_ranks(self._action, INTACT):
            entries = leaves.entries()
        return entries

    def _commit(self, outcomes: list[Any]) -> None:
        try:
            for rank, outcome in enumerate(outcomes):
                if isinstance(outcome, str):
                    raise _Failure(rank, outcome)
            files: list[Written] = list(map(pickle.loads, outcomes))
            contents = metadata.encode(
                metadata.combine(written.table for written in files),
                self._id,
                ranks=len(files),
                checksums={written.file: written.checksums for written in files},
                first_meshes=self._first_meshes,
                differing_parameters=self._differing_parameters,
                ties=self._ties,
            )
            commit.finish(self._folder, self._id, contents, {w.file: w.size for w in files})
        except Exception:
            self._clear_away()
            raise

    def _clear_away(self) -> None:
        with contextlib.suppress(Exception):  # do not hide the error that made the save fail
            commit.remove(self._folder, {self._id} if self._rank == 0 else set())

    def _on_first_rank(
        self, given: list[Any], step: Callable[[list[Any]], Any], cause: Exception | None = None
    ) -> Any:
        """Call `step` on rank 0 with all ranks' `given`. Every rank gets its result or error."""

        def attempt(collected: list[Any]) -> tuple[Any, tuple[int, str] | None]:
            nonlocal cause
            try:
                return step(collected), None
            except _Failure as failure:
                return None, failure.args
            except Exception as error:
                cause = error
                return None, (0, together.describe(error))

        try:
            result, failure = (
                self.channel.decide(given, operator.add, attempt, lambda: self._action)
                if self.channel
                else attempt(given)
            )
        except RankLostError as error:
            raise RankLostError(
                f"Could not {self._action}: another rank has exited or failed. Any earlier "
                "checkpoint there is intact, unless this one was complete and has replaced it."
            ) from error
        if failure:
            rank, reason = failure
            raise CheckpointError(
                f"Could not {self._action} on rank {rank}: {reason} {INTACT}"
            ) from cause
        return result


def _place_of(value: Any) -> Any:
    """A key that is equal for entries of a state dict that are the same view of one storage."""
    if isinstance(value, ShardedTensor):
        return value._store, value._window
    local = value.to_local() if isinstance(value, DTensor) else value
    return (local.untyped_storage(), Window.of(local)) if parts.is_dense(local) else object()


class _Failure(Exception):
    """Its arguments are a rank, and the reason why that rank could not write its file."""


class _Leaves:
    """The state to save, flattened into leaves with dotted keys."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[KeyPath, Any]] = {}
        # The first key under which each optimizer state tensor was added, by the tensor's `id`.
        self._first_keys: dict[int, str] = {}

    def add_nested(self, path: KeyPath, value: Any, *, is_bare: bool = False) -> None:
        """Add the leaves of `value` and its outline; see [Note: outlines] in values.py.

        `is_bare` marks a single tensor, such as a weight, which needs no outline.
        """
        outline = values.flatten(value, path, self._add)
        if not is_bare or outline != values.key_of(path):
            self._add(values.outline_path(path), outline)

    def entries(self) -> dict[str, Entry]:
        """The entries on the meshes that this rank is in.

        It first checks that the ranks of each mesh have made the same writes to its tensors.
        """
        leaves = {key: leaf for key, (_, leaf) in sorted(self._found.items())}
        by_mesh: dict[int, dict[Any, None]] = {}
        for store in (leaf._store for leaf in leaves.values() if isinstance(leaf, ShardedTensor)):
            if store.sharding.index is not None:
                store.materialize()
                by_mesh.setdefault(store.sharding.key, {})[store] = None
        for _, stores in sorted(by_mesh.items()):
            agree(next(iter(stores)).sharding.channel(), "save", list(stores), can_wait=True)
        label_of, entries = functools.cache(copies.label_of), {}
        for key, (path, leaf) in self._found.items():
            if world.rank() in (mesh := mesh_of(leaf)):
                if parts.is_dense(leaf):
                    entries[key] = Entry(path, parts.to_write(key, leaf), label_of(mesh))
                else:
                    packed = values.pack(leaf, key)
                    entries[key] = Entry(path, packed, label_of(mesh), values.fingerprint(leaf))
        return entries

    def _add(self, path: KeyPath, leaf: Any) -> str:
        while (key := values.key_of(path)) in self._found:  # the keys 0 and "0" would collide
            path = (*path[:-1], f"{path[-1]}'")
        if isinstance(leaf, Tensor) and leaf.is_meta:
            raise CheckpointError(f"{key} is on the meta device, and has no values.")
        self._found[key] = path, leaf
        # If several optimizer states share a tensor, all their outlines get its first key, so that
        # it is still shared after loading.
        is_state = path[0] == "optimizer" and isinstance(leaf, Tensor) and path[1] != "param_groups"
        return self._first_keys.setdefault(id(leaf), key) if is_state else key
