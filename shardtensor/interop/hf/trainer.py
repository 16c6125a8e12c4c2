"""A `Trainer` for sharded models."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import TRAINING_ARGS_NAME

from shardtensor.comm import world
from shardtensor.construct.shard import shard
from shardtensor.errors import UnsupportedError
from shardtensor.interop import together
from shardtensor.interop.checkpoint.loading import load
from shardtensor.interop.checkpoint.saving import save
from shardtensor.interop.hf import saving
from shardtensor.interop.locations import Folder
from shardtensor.training.unit import UNIT
from shardtensor.training.wrap import wrap

_OPTIMIZER_FOLDER = "optimizer"


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with the model sharded and wrapped, in place of DDP.

    It takes the same arguments, and combines with other subclasses: `class T(Trainer, SFTTrainer)`.
    To choose units or a precision, call `shardtensor.wrap()` on the model first.
    """

    _is_saving_checkpoint = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UnsupportedError(
                "shardtensor.hf.Trainer shards the model itself. Remove `deepspeed` and `fsdp` "
                "from the training arguments and from the accelerate configuration."
            )
        if self.args.n_gpu > 1 or world.size() != self.args.world_size:
            raise UnsupportedError(
                f"The training arguments see {self.args.world_size} process(es) and "
                f"{self.args.n_gpu} GPU(s) in each, but the model needs {world.size()} "
                "processes with at most one GPU each. Start the script with torchrun, and set "
                "use_cpu=True if there are no GPUs."
            )
        shard(self.model)

    def _wrap_model(
        self, model: nn.Module, training: bool = True, dataloader: Any = None
    ) -> nn.Module:
        shard(model)
        if not any(UNIT in vars(module) for module in model.modules()):
            wrap(model, broadcast_buffers=self.args.ddp_broadcast_buffers is not False)
        # Evaluation mode sets up autocast and leaves out DDP. A later `prepare` then does nothing.
        return self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._is_saving_checkpoint = _internal_call
        super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if isinstance(self.model, transformers.PreTrainedModel) and not hasattr(
            self.model, "peft_config"
        ):
            # Resuming reads the weights by the model's own names.
            saving.save_pretrained(
                self.model, folder, save_original_format=not self._is_saving_checkpoint
            )
        elif hasattr(self.model, "peft_config"):
            saving.save_pretrained(self.model, folder)
        else:
            saving.save_weights(self.model.state_dict(), folder)
        with together.on_all_ranks(f"save to {folder}", "The weights have been saved."):
            if self.args.should_save:
                processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, schedule = Path(output_dir, _OPTIMIZER_FOLDER), self.lr_scheduler.state_dict()
        save([self.model], Folder(folder), [self.optimizer], schedule, weights={})

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None or not os.path.isdir(os.path.join(folder, _OPTIMIZER_FOLDER)):
            super()._load_optimizer_and_scheduler(folder)
            return
        schedule = load(
            [self.model],
            Folder(Path(folder, _OPTIMIZER_FOLDER)),
            [self.optimizer],
            True,
            with_weights=False,
        )
        self.lr_scheduler.load_state_dict(schedule)
