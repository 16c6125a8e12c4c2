"""`from_pretrained`, in which each rank reads only its own rows.

Transformers does the renaming, converting, tying and reporting as always. It is given a state dict
of sharded tensors that have not been read yet, and `init()` cuts each as it becomes a parameter.
"""

import contextlib
import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import utils

from shardtensor.comm.groups import local_device
from shardtensor.comm.sharding import Mesh
from shardtensor.construct.init import init
from shardtensor.errors import CheckpointError, UnsupportedError, UsageError
from shardtensor.interop.hf.tensor_files import unread_tensors
from shardtensor.tensor.sharded_tensor import ShardedTensor

_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)
_REFUSED_OPTIONS = (
    "device_map",
    "distributed_config",
    "gguf_file",
    "quantization_config",
    "state_dict",
    "tp_plan",
)


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    device: torch.device | str | int | None = None,
    lazy: bool = False,
    **options: Any,
) -> Any:
    """Load a pretrained model sharded, with about 1/N of its memory on each rank.

    `model_class` is a model class or an `AutoModel*`, and `options` are those of its own
    `from_pretrained`. All ranks of the mesh call this; it needs no `init()` around it. With
    `lazy`, no parameter is read yet, and the result is a source for `materialize()`.
    """
    if not hasattr(model_class, "from_pretrained"):
        raise UsageError(
            f"Pass a model class first, such as AutoModelForCausalLM, not {model_class!r}."
        )
    for option in _REFUSED_OPTIONS:
        if options.pop(option, None) is not None:
            raise UnsupportedError(
                f"shardtensor.hf.from_pretrained() does not take {option}: it reads unquantised "
                "weights from files, and places them by mesh= and device=."
            )
    name = os.fspath(name_or_path)
    hub = {option: options.pop(option) for option in _HUB_OPTIONS if option in options}
    files = _weight_files(
        name, options.pop("variant", None), options.pop("use_safetensors", None), hub
    )
    model_class, config, options = _configure(model_class, name, hub, options)
    if getattr(config, "quantization_config", None):
        raise UnsupportedError(f"{name} is quantised, and only unquantised weights can be sharded.")

    with init(mesh, device=device, lazy=lazy):
        state = {key: tensor for file in files for key, tensor in unread_tensors(file).items()}
        # Transformers refuses a default device, or takes it for a device map.
        with torch.device("cpu"):
            loaded = model_class.from_pretrained(None, config=config, state_dict=state, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        _read_buffers(model, None if device is None else local_device(device))
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate() and "generation_config" not in options:
        with contextlib.suppress(OSError):  # there is none, so the config's settings stay
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    return loaded


def _configure(
    model_class: Any, name: str, hub: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, Any, dict[str, Any]]:
    """The concrete class, its config with the user's overrides, and the options that remain."""
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    remote = {"trust_remote_code": options.pop("trust_remote_code", None) or False}
    own: dict[str, Any] = {
        key: options.pop(key)
        for key in ("dtype", "torch_dtype", "attn_implementation")
        if key in options
    }
    config = options.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        reader = transformers.AutoConfig if is_auto else model_class.config_class
        extra = remote if is_auto else {}
        config, options = reader.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **extra, **options
        )
        options = {
            key: value for key, value in options.items() if key not in (*hub, "name_or_path")
        }
    if is_auto:
        dtype = config.dtype
        with torch.device("meta"):
            probe = model_class.from_config(copy.deepcopy(config), **remote)
        model_class = type(probe)
        if type(probe.config) is not type(config):  # such as the text part of a multimodal model
            config = config.get_text_config()
            config.dtype = config.dtype or dtype
    return model_class, config, {**options, **own}


def _weight_files(
    name: str, variant: str | None, use_safetensors: bool | None, hub: dict[str, Any]
) -> list[Path]:
    def find(filename: str) -> Path | None:
        found = utils.cached_file(
            name, filename, _raise_exceptions_for_missing_entries=False, **hub
        )
        return None if found is None else Path(found)

    formats = [("model", "safetensors")] * (use_safetensors is not False)
    formats += [("pytorch_model", "bin")] * (use_safetensors is not True)
    tag = f".{variant}" if variant else ""
    try:
        for stem, suffix in formats:
            if single := find(f"{stem}{tag}.{suffix}"):
                return [single]
            if index := find(f"{stem}.{suffix}.index{tag}.json"):
                parts = {
                    part: find(part)
                    for part in sorted(set(json.loads(index.read_text())["weight_map"].values()))
                }
                if absent := [part for part, file in parts.items() if file is None]:
                    raise CheckpointError(
                        f"{name} lacks its file {absent[0]}. Fetch or save it again."
                    )
                return [file for file in parts.values() if file is not None]
    except (OSError, ValueError, KeyError) as error:
        raise CheckpointError(f"Could not find the weights of {name}: {error}") from error
    raise CheckpointError(
        f"{name} has no model.safetensors or pytorch_model.bin. Give a model's folder or id. For a "
        "PEFT adapter, load its base model here and pass that to PeftModel.from_pretrained()."
    )


def _read_buffers(model: nn.Module, device: torch.device | None) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            is_unread = isinstance(buffer, ShardedTensor)
            setattr(module, name, (buffer.full_tensor() if is_unread else buffer).to(device))  # type: ignore[attr-defined]
