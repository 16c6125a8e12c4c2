"""A strategy for Lightning's `Trainer`."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn

from shardtensor.comm import world
from shardtensor.comm.launchers import LIGHTNING_REMEDY
from shardtensor.construct.host_copies import HostCopies
from shardtensor.construct.init import init
from shardtensor.construct.names import plain_name
from shardtensor.construct.placements import is_distributed, shard_state
from shardtensor.construct.shard import place
from shardtensor.errors import UsageError
from shardtensor.interop import together
from shardtensor.interop.checkpoint import finding, loading, metadata, saving, values
from shardtensor.interop.ddp import ForTrainers
from shardtensor.interop.locations import Folder
from shardtensor.training import units as planning
from shardtensor.training.budget import checked_size
from shardtensor.training.offload import Offload
from shardtensor.training.unit import UNIT
from shardtensor.training.wrap import offload_of, wrap

# Where a checkpoint that Lightning is handed says that its optimizers' state is.
_FOLDER = "shardtensor_folder"

_wrapped_here: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class ShardTensorStrategy(DDPStrategy):
    """DDP's training with every parameter sharded. `configure_model()` runs under `init()`.

    The arguments that are named here are those of `shardtensor.wrap()`; a model that
    `configure_model()` has wrapped keeps its own. The rest are `DDPStrategy`'s.
    """

    strategy_name = "shardtensor"

    def __init__(
        self,
        *,
        units: planning.Choice = None,
        reshard_after_forward: bool = True,
        broadcast_buffers: bool = True,
        keep_gathered: int | str = 0,
        offload: Any = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for option in [*self._ddp_kwargs, *(name for name in options if name.startswith("ddp_"))]:
            raise UsageError(f"ShardTensorStrategy has no buckets, and takes no {option}.")
        if options.get("start_method", "popen") != "popen":
            raise UsageError(
                "A sharded model cannot return to the process that spawned its ranks. Leave "
                "start_method out, and run a script."
            )
        self._broadcast_buffers, self._offload = broadcast_buffers, offload
        self._wrap_options: dict[str, Any] = {
            "units": units,
            "broadcast_buffers": broadcast_buffers,
            "reshard_after_forward": reshard_after_forward,
            "keep_gathered": checked_size(keep_gathered),
        }

    def setup_distributed(self) -> None:
        super().setup_distributed()
        if world.size() != self.world_size:
            raise UsageError(
                f"The Trainer has {self.world_size} ranks, but a process group of {world.size()} "
                f"was started before it launched them, as by shardtensor.init(). {LIGHTNING_REMEDY}"
            )

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with init(device="cpu" if self._offloads() else self.root_device):
            yield

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        model, is_fitting = self.lightning_module, trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self._layer_sync.apply(model)
        self.precision_plugin.convert_module(place(model, syncs_buffers=self._broadcast_buffers))
        self.model_to_device()
        # A model that `configure_model()` has wrapped keeps its settings.
        is_users = any(UNIT in vars(module) for module in model.modules())
        if model in _wrapped_here or not is_users:
            _wrapped_here.add(model)
            wrap(model, offload=self._offload if self._offloads() else None, **self._wrap_options)
        self.model = ForTrainers(model, broadcast_buffers=self._broadcast_buffers)
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        if not (self._offloads() or offload_of(self.lightning_module)):
            super().model_to_device()
            return
        for module in self.lightning_module.modules():
            if isinstance(module, LightningModule):
                module._device = self.root_device  # which is all that its `to` would have to do

    def _offloads(self) -> bool:
        is_on_device = self.root_device.type != "cpu"
        return is_on_device and Offload.of(self._offload, self.lightning_module) is not None

    # Checkpoints

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """A sharded folder or, for weights alone, the one file that plain Lightning loads."""
        path = self.broadcast(filepath)
        if "optimizer_states" not in checkpoint:
            whole = apply_to_collection(checkpoint, Tensor, HostCopies(0, "save_checkpoint()").of)
            with together.on_all_ranks(f"save to {path}", "Training can go on.", is_slow=True):
                super().save_checkpoint(whole, path, storage_options)
            return
        if storage_options is not None:
            raise UsageError("ShardTensorStrategy takes no storage_options. Configure fsspec.")
        rest = {**checkpoint, "optimizer_states": []}
        weights = rest.pop("state_dict")
        # Such as a callback's averaged weights.
        others = {
            k: rest.pop(k) for k in list(rest) if any(map(is_distributed, values.leaves(rest[k])))
        }
        saving.save(
            [self.lightning_module],
            Folder(path),
            self.optimizers,
            rest,
            weights=weights,
            others=others,
        )

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        folder = Folder(self.broadcast(checkpoint_path))
        if not folder.has(metadata.FILE):
            with together.on_all_ranks(f"load {folder}", "Nothing has been changed."):
                finding.refuse_deepspeed(folder)
            return super().load_checkpoint(checkpoint_path, weights_only)
        own = self.lightning_module.state_dict()
        keys = {plain_name(self.lightning_module, key): key for key in own}
        weights, others, rest = loading.read(folder, {name: own[key] for name, key in keys.items()})
        state_dict = {keys.get(name, name): value for name, value in weights.items()}
        return {**rest, **others, "state_dict": state_dict, _FOLDER: str(folder)}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER in checkpoint:
            folder = Folder(checkpoint[_FOLDER])
            loading.load(
                [self.lightning_module], folder, self.optimizers, strict=True, with_weights=False
            )
            return
        super().load_optimizer_state_dict(checkpoint)
        for optimizer in self.optimizers:
            shard_state(optimizer)
