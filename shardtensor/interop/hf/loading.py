"""`from_pretrained`, in which each rank reads only its own rows.

Transformers finds the files, and does the renaming, converting, tying and reporting as always.
Where it would open the files, it is given lazy tensors that have not been read yet, and `init()`
shards each as it becomes a parameter.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import auto_factory
from transformers.utils import hub

from shardtensor.comm import callsite
from shardtensor.comm.agreement import agree
from shardtensor.comm.groups import environment, local_device
from shardtensor.comm.sharding import Mesh, resolve
from shardtensor.construct.init import init
from shardtensor.construct.placements import part_of
from shardtensor.construct.quantised import is_dequantising, require_known_method
from shardtensor.construct.session import Session
from shardtensor.errors import CheckpointError, UnsupportedError, UsageError
from shardtensor.interop.hf.quantising import SharedQuantising
from shardtensor.interop.hf.tensor_files import unread_tensors
from shardtensor.tensor import building, queue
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
                f"shardtensor.hf.from_pretrained() does not take {option}: it reads "
                "weights from files, and places them by mesh= and device=."
            )
    name = os.path.expanduser(name_or_path)
    options["trust_remote_code"] = options.get("trust_remote_code") or False
    # The stock loader loads to the default device, and initialises missing weights there.
    is_on_device = (default := torch.get_default_device()).type not in ("cpu", "meta")
    try:
        with init(mesh, device=default if is_on_device and device is None else device, lazy=lazy):
            session = building.now.session
            session.destination = session.device if is_on_device else None
            options["revision"] = _one_revision(name, options)
            # Hide the default device from transformers, which refuses it or takes it for a device
            # map.
            is_on_cpu = torch.get_default_device().type == "cpu"
            with contextlib.nullcontext() if is_on_cpu else torch.device("cpu"):
                loaded = _loader_for(model_class, name, options).from_pretrained(name, **options)
            model = loaded[0] if isinstance(loaded, tuple) else loaded
            _read_buffers(model)
            if session.device is not None:
                nn.Module.to(model, session.device)
    except OSError as error:
        raise CheckpointError(f"Could not load {name}: {error}") from error
    return loaded


@queue.together()
def load_original_format(model: Any, folder: Path) -> bool:
    """Load files whose names transformers must convert, into the model's existing tensors.

    Returns False, without loading, if the files are not in the model's original format.
    """
    if not isinstance(model, transformers.PreTrainedModel) or hasattr(model, "peft_config"):
        return False
    own = model.state_dict()
    saved = {key for file in folder.glob("model*.safetensors") for key in unread_tensors(file)}
    blanks = {key: torch.empty(value.shape, device="meta") for key, value in own.items()}
    if saved <= own.keys() or not saved <= revert_weight_conversion(model, blanks).keys():
        return False
    kind = next(c for c in type(model).__mro__ if not c.__name__.startswith("FSDP"))
    source = from_pretrained(kind, folder, lazy=True, config=model.config, dtype=model.dtype)
    unread = source.state_dict()
    del source
    with torch.no_grad():
        for key, target in own.items():
            whole = unread.pop(key)
            whole = whole.full_tensor() if isinstance(whole, ShardedTensor) else whole
            target.copy_(part_of(whole.to(target.device), like=target))
    return True


def _one_revision(name: str, options: dict[str, Any]) -> Any:
    """The Hub commit that the first rank resolves, so that all ranks load the same files."""
    wanted = {
        key: options[key] for key in ("cache_dir", "local_files_only", "token") if key in options
    }
    own = hub.resolve_revision(name, options.get("revision"), **wanted)
    sharding = building.now.session.sharding
    if sharding.index is None or os.path.exists(name):
        return own
    return agree(sharding.channel(), "load a pretrained model", (), own, merge=lambda low, _: low)


def _loader_for(model_class: Any, name: str, options: dict[str, Any]) -> Any:
    """A class that loads like `model_class`, but from lazy tensors."""
    is_auto = not issubclass(model_class, transformers.PreTrainedModel)
    where = {option: options[option] for option in _HUB_OPTIONS if option in options}
    code = {key: options.get(key) for key in ("trust_remote_code", "code_revision")}
    config = options.get("config")
    if not isinstance(config, transformers.PreTrainedConfig):
        source = name if is_auto or config is None else config
        if not transformers.PreTrainedConfig.get_config_dict(source, **where)[0]:
            raise CheckpointError(
                f"{source} has no config.json. Give a model's folder or id. For a PEFT adapter, "
                "load its base model here and pass that to PeftModel.from_pretrained()."
            )
        reader = transformers.AutoConfig if is_auto else model_class.config_class
        config = reader.from_pretrained(source, **where, **(code if is_auto else {}))
    is_quantised = any(
        getattr(c, "quantization_config", None) for c in (config, config.get_text_config())
    )
    if is_quantised or options.get("quantization_config") is not None:
        options["device_map"] = {"": "cpu"}  # or transformers reserves memory for the whole model
    if not is_auto:
        return _reading_lazily(model_class)

    # Choose as an auto class does: trusted remote code wins, unless the config is mapped to a local
    # class from outside transformers.
    local = type(config) in model_class._model_mapping and auto_factory._get_model_class(
        config, model_class._model_mapping
    )
    remote = code["trust_remote_code"] and getattr(config, "auto_map", {}).get(model_class.__name__)
    if remote and (not local or local.__module__.startswith("transformers.")):
        found = get_class_from_dynamic_module(
            remote, name, code_revision=code["code_revision"], **where
        )
        found.register_for_auto_class(model_class)
        local = auto_factory.add_generation_mixin_to_remote_model(found)
    mapping = {type(config): _reading_lazily(local)} if local else model_class._model_mapping
    return type(model_class.__name__, (model_class,), {"_model_mapping": mapping})


@functools.cache
def _reading_lazily(model_class: Any) -> Any:
    """A subclass that overrides `_load_pretrained_model`. Calling it makes a `model_class`."""

    def load(
        model: Any, _: object, files: list[str], config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        state = {key: t for file in files for key, t in unread_tensors(Path(file)).items()}
        # Put loaded weights straight on the session's device. Weights that the files lack are
        # initialised afterwards, on the device that the stock loader would use.
        session = building.now.session
        with _quantising(config.hf_quantizer, model, session) as quantise:
            before, session.destination = session.destination, session.device
            try:
                result = model_class._load_pretrained_model(
                    model, state, files, config, *args, **kwargs
                )
                quantise()
                return result
            finally:
                session.destination = before

    attributes = {
        "__module__": __name__,
        "__new__": lambda _, *args, **kwargs: model_class(*args, **kwargs),
        "_load_pretrained_model": staticmethod(load),
        "config_class": model_class.config_class,
        "is_remote_code": model_class.is_remote_code,
    }
    return type(model_class.__name__, (model_class,), attributes)


@contextlib.contextmanager
def _quantising(quantizer: Any, model: nn.Module, session: Session) -> Iterator[Callable[[], None]]:
    """Divide a quantiser's work among the ranks. Yields a function to call after loading."""
    if quantizer is None or is_dequantising(quantizer):
        yield lambda: None
        return
    require_known_method(quantizer, model)
    # Quantise on the device that the stock loader would use, since kernels may round differently,
    # and put the model there. Use only its type: its index is the current device, which may not
    # have been set yet.
    usual = torch.device((quantizer.update_device_map(None) or {"": session.device or "cpu"})[""])
    is_given = session.device is not None and session.device.type == usual.type
    device = local_device(session.device if is_given else usual.type)  # type: ignore[arg-type]
    session.device = session.device or (None if device.type == "cpu" else device)
    shared = SharedQuantising(quantizer.get_quantize_ops(), session.sharding, device)
    quantizer.get_quantize_ops = lambda: shared
    try:
        yield shared.finish
    finally:
        del quantizer.get_quantize_ops


@contextlib.contextmanager
def sharding_what_is_loaded() -> Iterator[None]:
    """For code that calls the stock `from_pretrained` itself: shard each weight as it arrives.

    Unlike `init()`, this does not affect other parameters, tensors or generators.
    """
    session = Session(resolve(None, None, torch.device("cpu")), None, False, None)

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if callsite.find_caller(["transformers.modeling_utils.from_pretrained"]):
            with queue.together():
                session.on_parameter(module, name, parameter)

    # Turn off transformers' loading threads, which would cast every whole weight in advance.
    with (
        register_module_parameter_registration_hook(on_parameter),
        environment("HF_DEACTIVATE_ASYNC_LOAD", "1"),
    ):
        yield
    session.finish()


def _read_buffers(model: nn.Module) -> None:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if isinstance(buffer, ShardedTensor):
                setattr(module, name, buffer.full_tensor())
