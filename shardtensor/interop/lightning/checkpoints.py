"""The part of the Lightning strategy that saves checkpoints and resumes from them."""

import io
import os
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from shardtensor.checkpoint import loading, parts, saving, together, values
from shardtensor.checkpoint.locations import Folder
from shardtensor.comm import signals, world
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.channel import channel_of
from shardtensor.construct.host_copies import HostCopies
from shardtensor.construct.names import plain_name
from shardtensor.construct.placements import is_distributed
from shardtensor.construct.shard import place
from shardtensor.errors import CheckpointError, UnsupportedError, UsageError
from shardtensor.interop.lightning import names

# In a loaded checkpoint, each of `optimizer_states` has under this key the folder of its state.
_FOLDER = "shardtensor_folder"
# The key of the trainer's state as one pickle, if it has objects that `weights_only` refuses.
_PICKLE = "shardtensor_pickle"
# The key of the optimizers' `param_groups`, as the script's hooks have left them.
_GROUPS = "shardtensor_param_groups"
_GOES_ON = "Training can go on."
_STATE_REMEDY = (
    "A hook may change an optimizer's param_groups, or set optimizer_states to []. Make other "
    "changes to the optimizer itself."
)


class _InFolder(dict[str, Any]):
    """An optimizer's state dict as load hooks see it. Its `state` stays in the folder."""

    def __missing__(self, key: str) -> NoReturn:
        raise UnsupportedError(f"A sharded checkpoint does not show {key!r} here. {_STATE_REMEDY}")


class ShardedCheckpoints(DDPStrategy):
    _broadcast_buffers: bool
    _is_alone = False
    # Lightning's handler for Slurm's warning of the time limit, and the signal once it has come.
    _requeue: Callable[..., Any] | None = None
    _received: int | None = None

    def shard_model(self) -> None:
        place(self.lightning_module, syncs_buffers=self._broadcast_buffers)

    def _has_own_plugin(self) -> bool:
        plugin: Any = self.checkpoint_io
        plugin = plugin.checkpoint_io if type(plugin) is AsyncCheckpointIO else plugin
        return type(plugin) is not TorchCheckpointIO

    def _is_uploaded(self) -> bool:
        """Whether a logger uploads checkpoints. Loggers skip folders, so they need one file."""
        return any(getattr(each, "_log_model", 0) for each in self.lightning_module.trainer.loggers)

    # Saving

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Save a sharded folder if possible, and otherwise the one file that Lightning writes."""
        signals.look_for_handlers()
        if signals.in_handler() or self._has_failed_alone():
            self._save_alone(checkpoint, str(filepath), storage_options)
            return
        takes_folders = not (self._has_own_plugin() or self._is_uploaded())
        path, as_folder = self.broadcast((str(filepath), takes_folders))
        action, as_folder = f"save to {path}", as_folder and "optimizer_states" in checkpoint
        if as_folder and storage_options is not None:
            raise UsageError("ShardTensorStrategy takes no storage_options. Configure fsspec.")
        target = self._on_first_rank(action, lambda: self._prepare(path, as_folder))
        if as_folder:
            self._save_folder(checkpoint, Folder(target))
            self._on_first_rank(action, lambda: names.finish(path, target, as_folder=True))
        else:
            whole = apply_to_collection(checkpoint, Tensor, HostCopies(0, "save_checkpoint()").of)
            self._on_first_rank(
                action, lambda: self._save_file(whole, path, target, storage_options)
            )

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and self._is_folder(str(filepath)):
            names.remove(str(filepath))
        else:
            super().remove_checkpoint(filepath)

    def _is_folder(self, path: str) -> bool:
        """Whether `path` is a sharded checkpoint. A custom plugin's paths may not be real ones."""
        return (not self._has_own_plugin() or os.path.isdir(path)) and names.is_folder(path)

    def _prepare(self, path: str, as_folder: bool) -> str:
        if as_folder:
            self._wait_for_files()
        elif not self._is_folder(path):
            return path
        return names.prepare(path, as_folder=as_folder)

    def _save_file(self, whole: dict[str, Any], path: str, target: str, options: Any) -> None:
        replaces = target != path or self._is_folder(path)
        self.checkpoint_io.save_checkpoint(whole, target, storage_options=options)
        if replaces:
            self._wait_for_files()
            names.finish(path, target, as_folder=False)

    def _wait_for_files(self) -> None:
        if isinstance(self.checkpoint_io, AsyncCheckpointIO):
            self.checkpoint_io.teardown()  # waits for pending writes; it restarts on next use

    def _save_folder(self, checkpoint: dict[str, Any], folder: Folder) -> None:
        states = checkpoint["optimizer_states"]
        for state, optimizer in zip(states, self.optimizers, strict=False):
            if len(states) != len(self.optimizers) or (
                optimizer.state and state.get("state") == {}
            ):
                raise UnsupportedError(f"A hook has removed an optimizer's state. {_STATE_REMEDY}")
        groups = [[_numbers_of(g) for g in state.get("param_groups", ())] for state in states]
        rest = {**checkpoint, "optimizer_states": [], _GROUPS: groups}
        weights = rest.pop("state_dict")
        # Other sharded state, such as a callback's averaged weights, is saved in shards too.
        others = {
            k: rest.pop(k) for k in list(rest) if any(map(is_distributed, values.leaves(rest[k])))
        }
        with together.on_all_ranks(f"save to {folder}", _GOES_ON):
            try:
                values.pack(rest, "The trainer's state")
            except CheckpointError:
                torch.save(rest, pickled := io.BytesIO())
                rest = {_PICKLE: torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8)}
        module, optimizers = self.lightning_module, self.optimizers if states else []
        saving.save([module], folder, optimizers, rest, weights=weights, others=others)

    def _on_first_rank(self, action: str, step: Callable[[], Any]) -> Any:
        with together.on_all_ranks(action, _GOES_ON, is_slow=True):
            result = step() if self.is_global_zero else None
        return together.merge(action, result, lambda low, _: low)

    # Saving after an exception, which the other ranks may not have had

    def _has_failed_alone(self) -> bool:
        if self.lightning_module.trainer.interrupted and not self._is_alone and world.size() > 1:
            channel = channel_of(range(world.size()))
            self._is_alone = agree(channel, "save after an exception", is_read=True) is ALONE
        return self._is_alone

    def _save_alone(self, checkpoint: dict[str, Any], path: str, options: Any) -> None:
        """Save one file from rank 0, as under DDP, when the other ranks may not be saving.

        See [Note: acting alone] in comm/rounds.py.
        """
        if self.is_global_zero:
            whole = apply_to_collection(checkpoint, Tensor, lambda t: parts.whole(t).cpu())
            self._save_file(whole, path, self._prepare(path, as_folder=False), options)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            super().barrier(*args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_alone else super().reduce_boolean_decision(decision, all)

    # Slurm's signal reaches each rank at a different point of a step, so handling it is put off
    # until the next step begins.

    def on_train_start(self) -> None:
        super().on_train_start()
        cluster, self._requeue, self._received = self.cluster_environment, None, None
        if not isinstance(cluster, SLURMEnvironment) or not cluster.auto_requeue:
            return
        number: Any = cluster.requeue_signal
        if callable(handler := signal.getsignal(number)):
            self._requeue = handler
            if threading.current_thread() is threading.main_thread():
                # Lightning puts the earlier handlers back when it is done.
                signal.signal(number, lambda received, _: setattr(self, "_received", received))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        if self._requeue is None:
            return
        # Go by rank 0's signal: it requeues the job, and the others may get theirs a step later.
        own = self._received if self.is_global_zero else None
        if received := together.merge("look for Slurm's signal", own, lambda low, _: low):
            self._received = None
            self._requeue(received, None)

    # Resuming

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        path = str(self.broadcast(checkpoint_path))
        if not self._on_first_rank(f"load {path}", lambda: self._is_folder(path)):
            return super().load_checkpoint(checkpoint_path, weights_only)
        self.shard_model()  # `setup` has not run yet, and each rank must read only its shards
        own = self.lightning_module.state_dict()
        keys = {plain_name(self.lightning_module, key): key for key in own}
        like = {name: own[key] for name, key in keys.items()}
        weights, others, rest = loading.read(Folder(path), like)
        if _PICKLE in rest:
            pickled = io.BytesIO(rest[_PICKLE].numpy().tobytes())
            rest = torch.load(pickled, "cpu", weights_only=weights_only)
        state_dict = {keys.get(name, name): value for name, value in weights.items()}
        states = [
            _InFolder({_FOLDER: path, **({"param_groups": groups} if groups else {})})
            # Checkpoints of releases up to 0.3 lack this key.
            for groups in rest.pop(_GROUPS, [None])
        ]
        return {**rest, **others, "state_dict": state_dict, "optimizer_states": states}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # A hook may have emptied the list, to start the optimizers afresh.
        if (states := checkpoint["optimizer_states"]) and _FOLDER in states[0]:
            module, folder = self.lightning_module, Folder(states[0][_FOLDER])
            loading.load([module], folder, self.optimizers, strict=True, with_weights=False)
            for state, optimizer in zip(states, self.optimizers, strict=False):
                pairs = zip(optimizer.param_groups, state.get("param_groups", ()), strict=False)
                for group, shown in pairs:
                    group.update(shown)
            return
        super().load_optimizer_state_dict(checkpoint)


def _numbers_of(group: dict[str, Any]) -> dict[str, Any]:
    """The settings of a group, such as `lr` and `betas`, that a hook can change."""
    kinds = {key: set(map(type, values.leaves(value))) for key, value in group.items()}
    return {
        key: group[key] for key in group if key != "params" and kinds[key] <= {int, float, bool}
    }
