"""The part of the strategy that saves and resumes, and keeps what Lightning promises of that."""

import io
import signal
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from shardtensor.comm import callsite, world
from shardtensor.comm.agreement import ALONE, agree
from shardtensor.comm.channel import channel_of
from shardtensor.construct.host_copies import HostCopies
from shardtensor.construct.names import plain_name
from shardtensor.construct.placements import is_distributed, shard_state
from shardtensor.errors import CheckpointError, UnsupportedError, UsageError
from shardtensor.interop import together
from shardtensor.interop.checkpoint import loading, parts, saving, values
from shardtensor.interop.lightning import names
from shardtensor.interop.locations import Folder

# Where the one entry of a loaded checkpoint's `optimizer_states` says that the real ones are.
_FOLDER = "shardtensor_folder"
# Under this key, the trainer's state is one pickle, since it holds objects that need their code.
_PICKLE = "shardtensor_pickle"
_GOES_ON = "Training can go on."
_FILES_REMEDY = (
    "A checkpoint that training resumes from is a folder, to which each rank writes its part. "
    "Those of ModelCheckpoint(save_weights_only=True) are files."
)


class ShardedCheckpoints(DDPStrategy):
    _is_alone = False
    # The handler of Slurm's warning of the time limit, and the signal if it has come.
    _requeue: Callable[..., Any] | None = None
    _received: int | None = None

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def refuse_takers_of_files(self, trainer: Any) -> None:
        if all(getattr(saver, "save_weights_only", 0) for saver in trainer.checkpoint_callbacks):
            return
        self._refuse_other_plugin()
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                raise UnsupportedError(
                    f"{type(logger).__name__}(log_model=...) uploads only files. {_FILES_REMEDY} "
                    "Leave log_model out, or save only those."
                )

    def _refuse_other_plugin(self) -> None:
        plugin: Any = self.checkpoint_io
        plugin = plugin.checkpoint_io if type(plugin) is AsyncCheckpointIO else plugin
        if type(plugin) is not TorchCheckpointIO:
            raise UnsupportedError(
                f"{type(plugin).__name__} would have to write all of a checkpoint from one rank. "
                f"{_FILES_REMEDY} Leave the plugin out and give an fsspec URL, or save only those."
            )

    # Saving

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """A sharded folder or, for weights alone, the one file that plain Lightning loads."""
        if self._has_failed_alone():
            self._save_alone(checkpoint, str(filepath), storage_options)
            return
        path, as_folder = str(self.broadcast(filepath)), "optimizer_states" in checkpoint
        if as_folder:
            self._refuse_other_plugin()
            if storage_options is not None:
                raise UsageError("ShardTensorStrategy takes no storage_options. Configure fsspec.")
        action = f"save to {path}"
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
        if self.is_global_zero and names.is_folder(str(filepath)):
            names.remove(str(filepath))
        else:
            super().remove_checkpoint(filepath)

    def _prepare(self, path: str, as_folder: bool) -> str:
        if as_folder:
            self._wait_for_files()
        return names.prepare(path, as_folder=as_folder)

    def _save_file(self, whole: dict[str, Any], path: str, target: str, options: Any) -> None:
        replaces = target != path or names.is_folder(path)
        self.checkpoint_io.save_checkpoint(whole, target, storage_options=options)
        if replaces:
            self._wait_for_files()
            names.finish(path, target, as_folder=False)

    def _wait_for_files(self) -> None:
        if isinstance(self.checkpoint_io, AsyncCheckpointIO):
            self.checkpoint_io.teardown()  # it starts again by itself

    def _save_folder(self, checkpoint: dict[str, Any], folder: Folder) -> None:
        rest = {**checkpoint, "optimizer_states": []}
        weights = rest.pop("state_dict")
        # Such as a callback's averaged weights.
        others = {
            k: rest.pop(k) for k in list(rest) if any(map(is_distributed, values.leaves(rest[k])))
        }
        with together.on_all_ranks(f"save to {folder}", _GOES_ON):
            try:
                values.pack(rest, "The trainer's state")
            except CheckpointError:
                torch.save(rest, pickled := io.BytesIO())
                rest = {_PICKLE: torch.frombuffer(bytearray(pickled.getvalue()), dtype=torch.uint8)}
        module = self.lightning_module
        saving.save([module], folder, self.optimizers, rest, weights=weights, others=others)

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
        """As under DDP, the first rank writes one file. See [Note: reading alone]."""
        if self.is_global_zero:
            whole = apply_to_collection(checkpoint, Tensor, lambda t: parts.whole(t).cpu())
            self._save_file(whole, path, names.prepare(path, as_folder=False), options)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if not self._is_alone:
            super().barrier(*args, **kwargs)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_alone else super().reduce_boolean_decision(decision, all)

    # Slurm's signal reaches each rank somewhere else in a step, so its handler waits for the next.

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
        # The first rank requeues the job, and the others' signal may come a step later.
        own = self._received if self.is_global_zero else None
        if received := together.merge("look for Slurm's signal", own, lambda low, _: low):
            self._received = None
            self._requeue(received, None)

    # Resuming

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if weights_only is None:  # Lightning drops it for a strategy that restores after setup
            weights_only = callsite.argument_of(Trainer._run.__code__, "weights_only")
        path = str(self.broadcast(checkpoint_path))
        if not self._on_first_rank(f"load {path}", lambda: names.is_folder(path)):
            return super().load_checkpoint(checkpoint_path, weights_only)
        own = self.lightning_module.state_dict()
        keys = {plain_name(self.lightning_module, key): key for key in own}
        like = {name: own[key] for name, key in keys.items()}
        weights, others, rest = loading.read(Folder(path), like)
        if _PICKLE in rest:
            pickled = io.BytesIO(rest[_PICKLE].numpy().tobytes())
            rest = torch.load(pickled, "cpu", weights_only=weights_only)
        state_dict = {keys.get(name, name): value for name, value in weights.items()}
        return {**rest, **others, "state_dict": state_dict, "optimizer_states": [{_FOLDER: path}]}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        # A hook may have emptied the list, to start the optimizers afresh.
        if (states := checkpoint["optimizer_states"]) and _FOLDER in states[0]:
            module, folder = self.lightning_module, Folder(states[0][_FOLDER])
            loading.load([module], folder, self.optimizers, strict=True, with_weights=False)
            return
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            shard_state(optimizer)
