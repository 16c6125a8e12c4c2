"""A `Trainer` for sharded models."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINING_ARGS_NAME

from shardtensor.checkpoint import together
from shardtensor.checkpoint.finding import refuse_deepspeed
from shardtensor.checkpoint.loading import load
from shardtensor.checkpoint.locations import Folder
from shardtensor.checkpoint.saving import save
from shardtensor.comm import world
from shardtensor.construct.gathered import gathered
from shardtensor.construct.shard import place
from shardtensor.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    UnsupportedError,
    UsageError,
)
from shardtensor.interop.ddp import ForTrainers
from shardtensor.interop.hf import layouts, saving
from shardtensor.interop.hf.loading import load_original_format, sharding_what_is_loaded
from shardtensor.optim.clip import clip_grad_norm_
from shardtensor.training import containers
from shardtensor.training.budget import checked_size
from shardtensor.training.offload import Offload
from shardtensor.training.unit import UNIT
from shardtensor.training.wrap import offload_of, wrap

_OPTIMIZER_FOLDER = "optimizer"


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with the model sharded and wrapped, in place of DDP.

    It takes the same arguments, and combines with other subclasses: `class T(Trainer, SFTTrainer)`.
    `keep_gathered` and `offload` are passed to `shardtensor.wrap()`. To set other arguments of
    `wrap()`, call it on the model first. A model that holds DTensors keeps its layout.
    """

    _is_saving_checkpoint = _has_gathered = False
    _ranks_per_batch = 1

    def __init__(
        self, *args: Any, keep_gathered: int | str = 0, offload: Any = None, **kwargs: Any
    ) -> None:
        self._keep_gathered, self._offload = checked_size(keep_gathered), offload
        given = (*args, *kwargs.values())
        settings = (a.ddp_broadcast_buffers for a in given if isinstance(a, TrainingArguments))
        self._broadcasts_buffers = False not in settings
        # TRL's trainers load further models, such as a reference, and move each to the device at
        # once. So those must be sharded as they load.
        is_trl = any(base.__module__.startswith("trl.") for base in type(self).__mro__)
        for model in _models_in(given) if is_trl else ():
            self._shard(model)
        with sharding_what_is_loaded() if is_trl else contextlib.nullcontext():
            super().__init__(*args, **kwargs)
        self._check_setup()
        self._shard(self.model)
        for model in _models_in(vars(self).values()) if is_trl else ():
            if model not in set(self.model.modules()):
                self._wrap_once(model)

    def _shard(self, model: nn.Module) -> None:
        if not layouts.has_dtensors(model):
            place(model, syncs_buffers=self._broadcasts_buffers)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        self._shard(model)  # the whole model may not fit on the device
        if Offload.of(self._offload, model) is None and offload_of(model) is None:
            super()._move_model_to_device(model, device)

    def _check_setup(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise UnsupportedError(
                "shardtensor.hf.Trainer shards the model itself. Remove `deepspeed` and `fsdp` "
                "from the training arguments and from the accelerate configuration."
            )
        if layouts.has_dtensors(self.model):
            self._ranks_per_batch = layouts.ranks_per_batch(self.model)
        elif not dist.is_initialized():
            self._shard(self.model)  # starts the process group
        if self.args.n_gpu > 1 or world.size() != self.args.world_size:
            raise UnsupportedError(
                f"The training arguments see {self.args.world_size} process(es) and "
                f"{self.args.n_gpu} GPU(s) in each, but the model needs {world.size()} "
                "processes with at most one GPU each. Start the script with torchrun, and set "
                "use_cpu=True if there are no GPUs."
            )
        is_laid_out = layouts.has_dtensors(self.model) or _is_wrapped(self.model)
        if is_laid_out and (self._keep_gathered or self._offload):
            raise UsageError(
                "This model is wrapped or laid out already, and keeps its settings. Give "
                "keep_gathered and offload to wrap(), and not to the Trainer."
            )
        if self._ranks_per_batch > 1 and (
            hasattr(self, "reward_funcs") or self.args.eval_use_gather_object
        ):
            raise UnsupportedError(
                "Tensor-parallel ranks share a batch, and neither a trainer that samples nor "
                "eval_use_gather_object allows for that. Use shardtensor.wrap() or to_fsdp2()."
            )

    # Training

    def _wrap_model(
        self, model: nn.Module, training: bool = True, dataloader: Any = None
    ) -> nn.Module:
        if isinstance(model, ForTrainers):
            return model
        self._wrap_once(model)
        # Evaluation mode sets up autocast and leaves out DDP. A later `prepare` then does nothing.
        model = self.accelerator.prepare_model(model, device_placement=False, evaluation_mode=True)
        if not training or layouts.has_dtensors(model) or UNIT not in vars(model):
            return model
        return ForTrainers(model, broadcast_buffers=self._broadcasts_buffers)

    def _wrap_once(self, model: nn.Module) -> None:
        if layouts.has_dtensors(model):
            return
        self._shard(model)
        if not _is_wrapped(model):
            wrap(
                model,
                broadcast_buffers=self._broadcasts_buffers,
                keep_gathered=self._keep_gathered if model is self.model else 0,
                offload=self._offload,
            )

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        # Mixed precision must not cast the labels.
        for label in containers.tensors_in([inputs.get(name) for name in self.label_names]):
            vars(label)[containers.EXACT] = True
        return inputs

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        if grad_norm is not None:
            return grad_norm
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(model.parameters(), math.inf)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        # A sentence-transformers evaluator calls the model a different number of times on each
        # rank.
        with gathered(self.model, enabled=getattr(self, "evaluator", None) is not None):
            return super().evaluation_loop(*args, **kwargs)

    # Tensor parallelism

    def get_tp_size(self) -> int:
        return max(self._ranks_per_batch, super().get_tp_size())

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with layouts.sharing_batches(self.accelerator, self._ranks_per_batch):
            return super()._get_dataloader(*args, **kwargs)

    @property
    def gather_function(self) -> Any:
        if self._ranks_per_batch == 1:
            return self._gather_function
        return functools.partial(layouts.gather_each_once, self.accelerator, self._ranks_per_batch)

    @gather_function.setter
    def gather_function(self, function: Any) -> None:
        self._gather_function = function

    # Saving and resuming

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        self._is_saving_checkpoint = _internal_call
        with self._whole_on_first_rank(self._is_overridden("save_model")):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if self._has_gathered or self._is_overridden("_save"):
            with self._whole_on_first_rank(True):
                if world.rank() == 0:
                    super()._save(output_dir, state_dict)
            return
        if hasattr(self.model, "peft_config"):
            saving.save_pretrained(self.model, folder)
        elif isinstance(self.model, transformers.PreTrainedModel):
            # A checkpoint uses the model's own names, which is simplest for resuming, unless its
            # files are uploaded to the Hub.
            is_original = self.args.push_to_hub or not self._is_saving_checkpoint
            saving.save_pretrained(self.model, folder, save_original_format=is_original)
        else:
            saving.save_weights(self.model, folder)
        with together.on_all_ranks(f"save to {folder}", "The weights have been saved."):
            if self.args.should_save:
                processor = self.processing_class or getattr(self.data_collator, "tokenizer", None)
                if processor is not None:
                    processor.save_pretrained(folder)
                torch.save(self.args, folder / TRAINING_ARGS_NAME)

    def _is_overridden(self, method: str) -> bool:
        """Whether another base class, such as `SFTTrainer`, overrides this method of `Trainer`."""
        return getattr(super(), method).__func__ is not getattr(transformers.Trainer, method)

    @contextlib.contextmanager
    def _whole_on_first_rank(self, is_wanted: bool) -> Iterator[None]:
        before = self._has_gathered
        with gathered(self.model, only_rank=0, enabled=is_wanted and not before):
            self._has_gathered = before or is_wanted
            try:
                yield
            finally:
                self._has_gathered = before

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        folder, schedule = Path(output_dir, _OPTIMIZER_FOLDER), self.lr_scheduler.state_dict()
        save([self.model], Folder(folder), [self.optimizer], schedule, weights={})
        with together.on_all_ranks(f"save to {output_dir}", "The optimizer has been saved."):
            if world.rank() == 0:
                torch.save(_OptimizerFileStub(), Path(output_dir, OPTIMIZER_NAME))
                torch.save(schedule, Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder is None or not os.path.isdir(os.path.join(folder, _OPTIMIZER_FOLDER)):
            super()._load_optimizer_and_scheduler(folder)
            return
        source = Folder(Path(folder, _OPTIMIZER_FOLDER))
        try:
            schedule = load([self.model], source, [self.optimizer], strict=True, with_weights=False)
        except CheckpointNotFoundError as error:  # a script would start from scratch
            raise CheckpointError(f"{folder} has lost its optimizer: {error}") from None
        self.lr_scheduler.load_state_dict(_for_groups(schedule, len(self.optimizer.param_groups)))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        with together.on_all_ranks(f"resume from {resume_from_checkpoint}", "Nothing has changed."):
            refuse_deepspeed(Folder(resume_from_checkpoint))
        if not load_original_format(self.model, Path(resume_from_checkpoint)):
            with layouts.taking_whole_tensors(self.model):
                super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        if not load_original_format(self.model, Path(self.state.best_model_checkpoint)):
            with layouts.taking_whole_tensors(self.model):
                super()._load_best_model()


class _OptimizerFileStub:
    """Saved as `optimizer.pt`, since the stock `Trainer` silently skips a missing optimizer.

    Loading it raises an error that contains our explanation. It passes that to `torch.device`,
    which `weights_only` allows.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        reason = (
            f"the optimizer of this checkpoint is sharded, in the folder {_OPTIMIZER_FOLDER}/, so "
            "resume with shardtensor.hf.Trainer"
        )
        return torch.device, (reason,)


def _for_groups(schedule: dict[str, Any], count: int) -> dict[str, Any]:
    """A scheduler's state, adapted to `count` groups. Transformers splits groups by mesh."""
    saved = len(schedule.get("_last_lr", ()))
    lists = {k: v for k, v in schedule.items() if isinstance(v, list) and len(v) == saved != count}
    if saved and any(entry != entries[0] for entries in lists.values() for entry in entries):
        raise CheckpointError(
            f"The schedule was saved for {saved} parameter groups that differ, and the optimizer "
            f"has {count}. Resume in the layout that it was saved from."
        )
    return {**schedule, **{key: entries[:1] * count for key, entries in lists.items()}}


def _is_wrapped(model: nn.Module) -> bool:
    return any(UNIT in vars(module) for module in model.modules())


def _models_in(values: Iterable[Any]) -> list[nn.Module]:
    flat = (v for value in values for v in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(v for v in flat if isinstance(v, nn.Module) and hasattr(v, "config")))
