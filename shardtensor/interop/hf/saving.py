"""`save_pretrained`, which gathers only what it needs for one stored tensor at a time."""

import collections
import contextlib
import copy
import functools
import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import convert_file_size_to_int

from shardtensor.checkpoint import together
from shardtensor.checkpoint.locations import local_folder
from shardtensor.construct.arguments import require_floating, stages_of
from shardtensor.construct.names import plain_name
from shardtensor.errors import UnsupportedError, UsageError
from shardtensor.interop.hf import weight_folder
from shardtensor.interop.hf.replacing import replacing
from shardtensor.interop.hf.weight_folder import State
from shardtensor.interop.hf.whole_state import WholeState
from shardtensor.tensor import queue


@queue.together()
def save_pretrained(
    model: nn.Module | Sequence[nn.Module],
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> None:
    """Write a folder that plain transformers, or PEFT, loads. All ranks call this; rank 0 writes.

    The model may have any layout, and may be this rank's pipeline stage or a list of them. `dtype`
    casts floating-point tensors as they are written. The `options` for a transformers model are
    `max_shard_size`, `variant` and `save_original_format`. For a PEFT model, the adapter is saved,
    and `options` go to its own `save_pretrained`.
    """
    require_floating(dtype, "save_pretrained")
    stages = stages_of(model, "The first argument of save_pretrained()")
    folder, first = local_folder(path, "hf.save_pretrained()"), next(iter(stages), None)
    if not hasattr(first, "save_pretrained"):
        raise UsageError(
            f"{type(first).__name__} is not a transformers or PEFT model. Use shardtensor.save()."
        )
    has_adapters = getattr(first, "_hf_peft_config_loaded", False)
    if isinstance(first, transformers.PreTrainedModel) and not has_adapters:
        _save_model(stages, folder, dtype, **options)
    else:
        _save_adapters(stages, folder, dtype, options)


@queue.together()
def save_weights(model: nn.Module, folder: Path) -> None:
    """Write any module's state as `model.safetensors`."""
    state = WholeState([model])
    with replacing(folder, stale=None) as (staging, attempt):
        weight_folder.write(
            staging, attempt, state.blanks(None), lambda key: state.fetch(key, None)
        )


def _save_model(
    stages: list[Any],
    folder: Path,
    dtype: torch.dtype | None,
    max_shard_size: int | str = "5GB",
    variant: str | None = None,
    save_original_format: bool = True,
    safe_serialization: bool = True,
    **unknown: Any,
) -> None:
    if unknown or not safe_serialization:
        option = next(iter(unknown), "safe_serialization=False")
        raise UsageError(
            f"shardtensor.hf.save_pretrained() does not take {option}. "
            "It writes safetensors to a local folder, and takes dtype, max_shard_size, variant and "
            "save_original_format."
        )
    quantizer = getattr(stages[0], "hf_quantizer", None)
    if dtype is not None and quantizer is not None:
        raise UsageError("A quantised model's scales must keep their dtype. Leave dtype out.")
    model, state = stages[0], WholeState(stages, quantizer)
    unwanted = together.merge("save the model", _unwanted(model, state.own), operator.or_)
    blanks = {key: blank for key, blank in state.blanks(dtype).items() if key not in unwanted}
    convert: Any = functools.partial(_in_original_format, model) if save_original_format else dict
    with replacing(folder, weight_folder.pattern(variant)) as (staging, attempt):
        weight_folder.write(
            staging,
            attempt,
            blanks,
            lambda key: state.fetch(key, dtype),
            most_bytes=convert_file_size_to_int(max_shard_size),
            variant=variant,
            convert=convert,
            groups=_converted_together(convert, blanks),
            header=state.header,
            total_parameters=sum(b.numel() for k, b in blanks.items() if state.is_parameter(k)),
        )
        attempt(_save_configs, model, staging, dtype)


def _save_configs(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = dtype or model.dtype
    for name in config.sub_configs if dtype else ():
        if (part := getattr(config, name, None)) is not None:
            part.dtype = dtype
    if model.is_remote_code():
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _save_adapters(
    stages: list[Any], folder: Path, dtype: torch.dtype | None, options: dict[str, Any]
) -> None:
    from peft import get_peft_model_state_dict

    model, state = stages[0], WholeState(stages)
    names = {key: plain_name(model, key) for key in model.state_dict()}
    blanks = state.blanks(None)
    if not together.merge("save the adapter", blanks.keys() == set(names.values()), min):
        raise UnsupportedError(
            "PEFT saves an adapter from the whole model, and this one is in pipeline stages. Use "
            "shardtensor.save(), or merge the adapter first."
        )
    embeddings = options.get("save_embedding_layers", "auto")
    # Ask PEFT which of the meta tensors it would save. It renames and slices them, so they are
    # recognised by their storages.
    picked = {
        tensor.untyped_storage()
        for adapter in options.get("selected_adapters") or model.peft_config
        for tensor in get_peft_model_state_dict(
            model,
            {key: blanks[name] for key, name in names.items()},
            adapter,
            save_embedding_layers=embeddings,
        ).values()
    }
    with replacing(folder, stale=None) as (staging, attempt):
        wholes = {
            id(state.own[name]): state.fetch(name, dtype)
            for name, blank in blanks.items()
            if blank.untyped_storage() in picked
        }
        attempt(_save_with, model, wholes, os.fspath(staging), options)


def _save_with(model: Any, wholes: dict[int, Tensor], folder: str, options: dict[str, Any]) -> None:
    """Run the model's own save with `wholes` in place of the sharded parameters with those ids.

    Passing a state dict is not enough: to turn PiSSA into LoRA, PEFT loads another adapter into the
    model.
    """
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            for name, own in module._parameters.items():
                if id(own) in wholes:
                    undo.callback(module._parameters.__setitem__, name, own)
                    module._parameters[name] = nn.Parameter(wholes[id(own)].to(own.device), False)
        model.save_pretrained(folder, **options)


def _unwanted(model: Any, state: State) -> set[str]:
    """The keys to leave out: further names of tied weights, and `_keys_to_ignore_on_save`."""

    def are_one(first: Tensor, second: Tensor) -> bool:
        return first is second or (not isinstance(first, DTensor) and first.is_set_to(second))

    ties = getattr(model, "all_tied_weights_keys", {}).items()
    copies = {a for a, b in ties if a in state and b in state and are_one(state[a], state[b])}
    return copies | set(getattr(model, "_keys_to_ignore_on_save", None) or ())


def _in_original_format(model: Any, part: State) -> State:
    return revert_weight_conversion(model, dict(part))


def _converted_together(convert: Callable[[State], State], blanks: State) -> list[list[str]]:
    """Split the keys into small groups that `convert` can be given one at a time.

    The groups must convert to the same tensors as all keys at once would; q, k and v may have to
    become one tensor. Keys that fail by themselves are tried with the others of their module, and
    then with those of its parent.
    """

    def outline(keys: list[str]) -> dict[str, torch.Size]:
        return {name: t.shape for name, t in convert({key: blanks[key] for key in keys}).items()}

    waiting, found = list(blanks), []
    missing = outline(waiting)
    for steps in range(max((key.count(".") for key in blanks), default=0) + 1):
        groups, made = collections.defaultdict(list), {}
        for key in waiting:
            groups[key.rsplit(".", steps)[0]].append(key)
        for prefix, keys in groups.items():
            with contextlib.suppress(Exception):  # a conversion that lacks one of its inputs
                made[prefix] = outline(keys)
        makers = collections.Counter(name for names in made.values() for name in names)
        for prefix, shapes in made.items():
            if shapes and all(makers[n] == 1 and missing.get(n) == s for n, s in shapes.items()):
                found.append(groups.pop(prefix))
                for name in shapes:
                    del missing[name]
        waiting = [key for keys in groups.values() for key in keys]
    if waiting and outline(waiting) == missing:
        return [*found, waiting]
    return [list(blanks)] if waiting or missing else found
