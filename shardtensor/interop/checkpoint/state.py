"""`save()` and `load()`: a model, its optimizer and the generators, as a distributed checkpoint."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardtensor.comm import world
from shardtensor.errors import CheckpointError, UsageError
from shardtensor.interop import together
from shardtensor.tensor import digest
from shardtensor.tensor.rng_sync import generators_for
from shardtensor.tensor.sharded_tensor import ShardedTensor

PathLike = str | os.PathLike[str]

_UNCHANGED = "Nothing has been changed."


def save(
    model: nn.Module, path: PathLike, *, optimizer: Optimizer | None = None, extra: Any = None
) -> None:
    """Write a checkpoint in the format of `torch.distributed.checkpoint`. All ranks call this.

    A checkpoint that is already in the folder `path` stays whole until the new one is complete.
    `extra` is the first rank's; it may hold what `torch.load(weights_only=True)` accepts.
    """
    _check_arguments("save", model, path, optimizer)
    write(model, Path(path), {"model": _plain_names(model.state_dict())}, optimizer, extra)


def load(
    model: nn.Module, path: PathLike, *, optimizer: Optimizer | None = None, strict: bool = True
) -> Any:
    """Fill a model and an optimizer from a checkpoint, and return its `extra`. All ranks call this.

    Any number of ranks may have saved it. With `optimizer`, and the same number of ranks, each
    rank's random generators continue too. With `strict=False`, keys that only one side has are
    passed over. Names, shapes and file sizes are checked before anything is changed.
    """
    _check_arguments("load", model, path, optimizer)
    return read(model, Path(path), model.state_dict(), optimizer, strict)


def write(
    model: nn.Module, folder: Path, state: dict[str, Any], optimizer: Optimizer | None, extra: Any
) -> None:
    from shardtensor.interop.checkpoint import folders

    together.meet("save a checkpoint")
    with together.on_all_ranks(f"save to {folder}", _UNCHANGED):
        if optimizer is not None:
            state["optimizer"] = _by_name(optimizer, _names_in_order(model, optimizer))
        packed = None if extra is None else _pack(extra)
    if packed is not None and world.rank() == 0:
        state["extra"] = packed
    generators = {g.device.type: g.get_state() for g in generators_for(_device_of(model))}
    state["random"] = {f"rank{world.rank()}of{world.size()}": generators}
    folders.write(state, folder)


def read(
    model: nn.Module,
    folder: Path,
    weights: dict[str, Any],
    optimizer: Optimizer | None,
    strict: bool,
) -> Any:
    from shardtensor.interop.checkpoint import folders

    with together.on_all_ranks(f"load {folder}", _UNCHANGED):
        saved = folders.Saved(folder)
        keys = _match_model(saved, weights, strict) if weights else {}
        rest: dict[str, Any] = {key: saved.blank(key) for key in saved.under(("extra",))}
        if optimizer is not None:
            names = _names_in_order(model, optimizer)
            root = saved.find_optimizer()
            rest |= _optimizer_blanks(
                saved, root, dict(zip(names, _parameters(optimizer), strict=True))
            )
            stream = ("random", f"rank{world.rank()}of{world.size()}")
            rest |= {key: saved.blank(key) for key in saved.under(stream)}
        objects = {name: key for name, key in keys.items() if not isinstance(weights[name], Tensor)}
        for key in objects.values():
            rest |= {inner: saved.blank(inner) for inner in saved.under(saved.path_of(key))}
        saved.check_files([*rest, *(key for name, key in keys.items() if name not in objects)])
    saved.read(rest, _UNCHANGED)
    with together.on_all_ranks(f"load {folder}", _UNCHANGED):
        extra = None
        if "extra" in rest and isinstance(rest["extra"], Tensor):
            extra = torch.load(
                io.BytesIO(rest["extra"].numpy().tobytes()), "cpu", weights_only=True
            )
        if optimizer is not None:
            optimizer_state = _by_position(saved.nest(rest, root), optimizer, names, strict)

    targets = {key: weights[name] for name, key in keys.items() if name not in objects}
    for key, tensor in targets.items():
        if isinstance(tensor, ShardedTensor) and tensor._window.covers(
            tensor._store.numel, tensor._store.dtype
        ):
            tensor._store.restart(digest.of_text(key))  # and so a lazy one draws nothing
    saved.read(targets, "The model may be partly overwritten, so load another checkpoint.")
    # Hooks may have put copies in the state dict, and have work to do after loading.
    loaded = {
        name: saved.nest(rest, saved.path_of(objects[name])) if name in objects else weights[name]
        for name in keys
    }
    if loaded:
        model.load_state_dict(loaded, strict=False)
    if optimizer is not None:
        optimizer.load_state_dict(optimizer_state)
        states = saved.nest(rest, stream) or {}
        for generator in generators_for(_device_of(model)):
            if generator.device.type in states:
                generator.set_state(states[generator.device.type])
    return extra


def _check_arguments(caller: str, model: Any, path: Any, optimizer: Any) -> None:
    if not isinstance(model, nn.Module) or not isinstance(path, str | os.PathLike):
        raise UsageError(
            f"{caller}() takes a module and then a path, not {type(model).__name__} and "
            f"{type(path).__name__}."
        )
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}."
        )


def _plain_name(name: str) -> str:
    """A compiled module's wrapper is no part of a name."""
    return name.replace("_orig_mod.", "")


def _plain_names(state: Mapping[str, Any]) -> dict[str, Any]:
    return {_plain_name(name): value for name, value in state.items()}


def _device_of(model: nn.Module) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))


def _pack(extra: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(extra, buffer)
    try:
        torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except Exception:
        raise UsageError(
            "`extra` holds an object that could only be loaded by running code from the file. Use "
            "tensors, numbers, strings and containers of them, such as a state dict."
        ) from None
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _match_model(saved: Any, weights: dict[str, Any], strict: bool) -> dict[str, str]:
    """The checkpoint's key for each entry of the state dict that it has."""
    prefix = saved.find_model(list(map(_plain_name, weights)))
    keys, missing = {}, []
    for name, value in weights.items():
        key = prefix + _plain_name(name)
        if not saved.has(key):
            missing.append(name)
            continue
        keys[name] = key
        if isinstance(value, Tensor):
            if value.is_meta:
                raise CheckpointError(f"{name} is on the meta device. Use init(lazy=True) instead.")
            if saved.shape(key) != value.shape:
                shape = saved.shape(key)
                raise CheckpointError(
                    f"{name} has shape {tuple(value.shape)} in the model and "
                    f"{shape if shape is None else tuple(shape)} in the checkpoint. Build the "
                    "model as it was saved."
                )
    unexpected = saved.unclaimed(prefix, set(keys.values()))
    if not keys or (strict and (missing or unexpected)):
        sides = {"The checkpoint lacks": missing, "The model lacks": unexpected}
        lists = (
            f"{side} {', '.join(names[:5])}{' and more' * (len(names) > 5)}."
            for side, names in sides.items()
            if names
        )
        remedy = "Pass strict=False to load the rest." if keys else "It belongs to another model."
        raise CheckpointError(f"the keys differ. {' '.join(lists)} {remedy}")
    return keys


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names_in_order(model: nn.Module, optimizer: Optimizer) -> list[str]:
    names = {id(parameter): _plain_name(name) for name, parameter in model.named_parameters()}
    if not all(id(parameter) in names for parameter in _parameters(optimizer)):
        raise UsageError(
            "the optimizer has a parameter that is not in the model, and so has no name. Pass a "
            "module that holds them all, such as an nn.ModuleDict."
        )
    return [names[id(parameter)] for parameter in _parameters(optimizer)]


def _by_name(optimizer: Optimizer, names: list[str]) -> dict[str, Any]:
    """The optimizer's state with names for keys, as `get_optimizer_state_dict` lays it out."""
    state = optimizer.state_dict()
    return {
        "state": {names[i]: values for i, values in state["state"].items()},
        "param_groups": [
            {**g, "params": [names[i] for i in g["params"]]} for g in state["param_groups"]
        ],
    }


def _optimizer_blanks(saved: Any, root: tuple, parameters: dict[str, Tensor]) -> dict[str, Any]:
    blanks = {key: saved.blank(key) for key in saved.under((*root, "param_groups"))}
    for key in saved.under((*root, "state")):
        parameter = parameters.get(saved.path_of(key)[len(root) + 1])
        if parameter is not None:
            is_alike = parameter.dim() and saved.shape(key) == parameter.shape
            blanks[key] = saved.blank(key, like=parameter if is_alike else None)
    return blanks


def _by_position(
    saved: dict[str, Any], optimizer: Optimizer, names: list[str], strict: bool
) -> dict[str, Any]:
    current, groups = optimizer.state_dict()["param_groups"], saved["param_groups"]
    if len(groups) != len(current):
        raise CheckpointError(
            f"the optimizer has {len(current)} parameter group(s) and the checkpoint has "
            f"{len(groups)}. Make the optimizer as it was saved."
        )
    merged = []
    for own, theirs in zip(current, (groups[i] for i in range(len(groups))), strict=True):
        differing = sorted({names[i] for i in own["params"]} ^ set(theirs.get("params", ())))
        if strict and differing:
            raise CheckpointError(
                f"{differing[0]} is in a parameter group of only one of the two optimizers. Make "
                "the optimizer as it was saved, or pass strict=False."
            )
        absent = sorted(set(optimizer.defaults) - set(theirs))
        if len(absent) > len(optimizer.defaults) // 3 or ("betas" in theirs) != ("betas" in own):
            raise CheckpointError(
                f"it was saved with another kind of optimizer than {type(optimizer).__name__}. "
                "Use that kind, or load the model alone."
            )
        merged.append({**own, **theirs, "params": own["params"]})
    states = saved.get("state", {})
    return {
        "state": {i: states[name] for i, name in enumerate(names) if name in states},
        "param_groups": merged,
    }
