"""A strategy for Lightning's `Trainer`."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from shardtensor.comm import world
from shardtensor.comm.launchers import LIGHTNING_REMEDY
from shardtensor.construct.init import init
from shardtensor.errors import UsageError
from shardtensor.interop.ddp import ForTrainers
from shardtensor.interop.lightning.checkpoints import ShardedCheckpoints
from shardtensor.training import units as planning
from shardtensor.training.budget import checked_size
from shardtensor.training.offload import Offload
from shardtensor.training.unit import UNIT
from shardtensor.training.wrap import offload_of, wrap

_wrapped_here: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class ShardTensorStrategy(ShardedCheckpoints):
    """DDP's training with every parameter sharded. `configure_model()` runs under `init()`.

    The arguments named here are passed to `shardtensor.wrap()`, unless `configure_model()` has
    wrapped the model itself. All other arguments are those of `DDPStrategy`.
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
        self._is_alone = False
        if is_fitting and self._layer_sync:
            self._layer_sync.apply(model)
        self.shard_model()
        self.precision_plugin.convert_module(model)
        self.model_to_device()
        # A model that `configure_model()` has wrapped keeps its settings.
        is_wrapped = any(UNIT in vars(module) for module in model.modules())
        if model in _wrapped_here or not is_wrapped:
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
                # All that `to()` must do, as the shards stay on the host.
                module._device = self.root_device

    def _offloads(self) -> bool:
        is_on_device = self.root_device.type != "cpu"
        return is_on_device and Offload.of(self._offload, self.lightning_module) is not None
