"""`save_pretrained`, in which no rank ever holds more than one tensor of the model."""

import contextlib
import copy
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import convert_file_size_to_int

from shardtensor import layout
from shardtensor.comm import world
from shardtensor.construct.arguments import require_floating
from shardtensor.construct.gathered import whole_copy
from shardtensor.errors import UsageError
from shardtensor.interop.hf import weight_folder
from shardtensor.interop.hf.replacing import replacing
from shardtensor.interop.hf.weight_folder import State
from shardtensor.interop.locations import local_folder
from shardtensor.tensor.sharded_tensor import ShardedTensor


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> None:
    """Write a folder that plain transformers, or PEFT, loads. All ranks call this; rank 0 writes.

    `dtype` casts floating tensors on the way. The `options` for a transformers model are
    `max_shard_size`, `variant` and `save_original_format`. Of a PEFT model the adapter is saved,
    with the options of its own `save_pretrained`.
    """
    require_floating(dtype, "save_pretrained")
    if not hasattr(model, "save_pretrained"):
        raise UsageError(
            f"{type(model).__name__} is not a transformers or PEFT model. Use shardtensor.save()."
        )
    folder = local_folder(path, "hf.save_pretrained()")
    has_adapters = getattr(model, "_hf_peft_config_loaded", False)
    if isinstance(model, transformers.PreTrainedModel) and not has_adapters:
        _save_model(model, folder, dtype, **options)
    else:
        _save_adapters(model, folder, dtype, options)


def save_weights(state: State, folder: Path) -> None:
    """Write any state dict as `model.safetensors`."""
    with replacing(folder, stale=None) as (staging, attempt):
        weight_folder.write(
            staging, attempt, _blanks(state, None), lambda key: _on_first_rank(state[key], None)
        )


def _save_model(
    model: Any,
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
    state = _without_ties(model)
    with replacing(folder, weight_folder.pattern(variant)) as (staging, attempt):
        weight_folder.write(
            staging,
            attempt,
            _blanks(state, dtype),
            lambda key: _on_first_rank(state[key], dtype),
            most_bytes=convert_file_size_to_int(max_shard_size),
            variant=variant,
            convert=_converter(model, state) if save_original_format else dict,
            total_parameters=model.num_parameters(),
        )
        attempt(_save_configs, model, staging, dtype)


def _save_configs(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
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
    model: Any, folder: Path, dtype: torch.dtype | None, options: dict[str, Any]
) -> None:
    from peft import get_peft_model_state_dict

    state = model.state_dict()
    embeddings = options.get("save_embedding_layers", "auto")
    wanted = {
        tensor._store
        for adapter in options.get("selected_adapters") or model.peft_config
        for tensor in get_peft_model_state_dict(
            model, dict(state), adapter, save_embedding_layers=embeddings
        ).values()
        if isinstance(tensor, ShardedTensor)
    }
    with replacing(folder, stale=None) as (staging, attempt):
        for key, tensor in state.items():
            if isinstance(tensor, ShardedTensor) and tensor._store in wanted:
                state[key] = _on_first_rank(tensor, dtype)
        attempt(model.save_pretrained, os.fspath(staging), state_dict=state, **options)


def _without_ties(model: Any) -> State:
    state = model.state_dict()
    for copy_name, source in getattr(model, "all_tied_weights_keys", {}).items():
        if copy_name in state and source in state and state[copy_name].is_set_to(state[source]):
            del state[copy_name]
    for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
        state.pop(name, None)
    return state


def _blanks(state: State, dtype: torch.dtype | None) -> State:
    return {key: weight_folder.blank(t.shape, t.dtype, dtype) for key, t in state.items()}


def _converter(model: Any, state: State) -> Callable[[State], State]:
    """What gives one tensor the names and layout of the original checkpoints.

    If that would need several tensors at once, the model's own layout is kept; it loads as well.
    """
    blanks = _blanks(state, None)

    def convert(part: State) -> State:
        return revert_weight_conversion(model, dict(part))

    def outline(part: State) -> dict[str, torch.Size]:
        return {key: tensor.shape for key, tensor in part.items()}

    expected = outline(convert(blanks))
    is_renamed = expected != outline(blanks)
    with contextlib.suppress(Exception):
        parts = (convert({key: blank}) for key, blank in blanks.items())
        if is_renamed and {key: t.shape for part in parts for key, t in part.items()} == expected:
            return convert
    return dict


def _on_first_rank(tensor: Tensor, dtype: torch.dtype | None) -> Any:
    if dtype is not None and tensor.is_floating_point():
        tensor = tensor.to(dtype)
    if not isinstance(tensor, ShardedTensor):
        return tensor
    whole = whole_copy(tensor._store, "save_pretrained()", 0)
    return layout.lay(tensor._window, whole) if world.rank() == 0 else None
