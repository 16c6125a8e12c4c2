"""Preparing a quantised weight to be sharded.

Its "parts" are the plain tensors inside it, and a slot is the place where one is stored. See
[Note: quantised weights] in tensor/quantised.py.
"""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardtensor import internals
from shardtensor.errors import UnsupportedError
from shardtensor.tensor import quantised
from shardtensor.tensor.base import Sharded, sharded_of
from shardtensor.tensor.gradients import is_ranks_own
from shardtensor.tensor.quantised import Slot

# The quantisation methods of transformers whose inner tensors we can find.
_METHODS = ("bitsandbytes", "torchao")
_LARGEST_SHARED_BYTES = 4096
_PACKS_FOR_CPU = "support_avx512bf16_for_cpu"


def prepare_all(model: nn.Module) -> None:
    refuse_other_methods(model)
    found = [
        (f"{path}.{name}".lstrip("."), owner, name)
        for path, owner in model.named_modules()
        for name, parameter in owner._parameters.items()
        if quantised.is_quantised(parameter) and not is_ranks_own(parameter)
    ]
    for full_name, owner, name in found:
        _require_frozen(full_name, owner._parameters[name])
    for _, owner, name in found:
        prepare(owner, name)


def prepare(owner: nn.Module, name: str) -> list[Slot]:
    """Prepare the weight `name` of `owner`, and return the slots that hold its tensors."""
    weight: Any = owner._parameters[name]
    slots = [slot for slot in quantised.slots_of(owner, name) if slot.tensor is not None]
    with internals.outside_user_modes():
        for slot in slots:
            if slot.path and not isinstance(part := sharded_of(slot.tensor), Sharded):
                # Clone small tables of codes, since the library may share one among all its
                # weights.
                is_table = part.nbytes <= _LARGEST_SHARED_BYTES and not _is_alias(part, weight)
                slot.table[slot.name] = part.clone() if is_table else part.data
    if (
        quantised.is_wrapper(weight)
        and isinstance(owner, nn.Linear)
        and "forward" not in vars(owner)
    ):
        owner.forward = functools.partial(_recomputed, owner.forward)  # type: ignore[method-assign]
    if vars(owner).get(_PACKS_FOR_CPU):
        vars(owner)[_PACKS_FOR_CPU] = False
        vars(owner).setdefault("forward", functools.partial(_packing_a_copy, owner))
    return slots


def refuse_other_methods(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if (quantizer := vars(module).get("hf_quantizer")) is not None:
            require_known_method(quantizer, module, path)


def is_dequantising(quantizer: Any) -> bool:
    """Whether it only turns the weights of a quantised checkpoint into plain ones."""
    return quantizer.pre_quantized and getattr(quantizer.quantization_config, "dequantize", False)


def require_known_method(quantizer: Any, model: nn.Module, path: str = "") -> None:
    if quantizer.quantization_config.quant_method not in _METHODS and not is_dequantising(
        quantizer
    ):
        names = (n for n in model.state_dict() if quantizer.param_needs_quantization(model, n))
        packed = (n for n, tensor in model.state_dict().items() if tensor.itemsize == 1)
        name = f"{path}.{next(itertools.chain(names, packed), 'a weight')}".lstrip(".")
        raise UnsupportedError(
            f"{name} of this {type(model).__name__} is quantised by {type(quantizer).__name__}, "
            "whose weights cannot be sharded. Use bitsandbytes or torchao, or leave the model "
            "unsharded with shardtensor.init(enabled=False)."
        )


def _require_frozen(name: str, weight: Any) -> None:
    if vars(weight).get("has_fp16_weights"):
        raise UnsupportedError(
            f"{name} has has_fp16_weights=True, with which bitsandbytes keeps a whole 8-bit copy "
            "beside it on every rank. Pass False, and train an adapter."
        )
    if type(weight).__module__.startswith("torchao.float8"):
        raise UnsupportedError(
            f"{name} is a {type(weight).__name__}, which only FSDP2 can gather in float8. Convert "
            "the model with Float8LinearConfig(enable_fsdp_float8_all_gather=False): it then "
            "still computes in float8, and its weights are gathered in their own dtype."
        )
    if quantised.is_wrapper(weight) and weight.requires_grad:
        raise UnsupportedError(
            f"{name} is a {type(weight).__name__} that requires a gradient, and such a weight can "
            "be sharded only if it is frozen. Call requires_grad_(False), and train an adapter."
        )


def _is_alias(part: Tensor, weight: Tensor) -> bool:
    is_plain = internals.is_plain(weight)
    return is_plain and part.untyped_storage() is weight.untyped_storage()


def _packing_a_copy(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """The forward of a 4-bit layer on a CPU for which bitsandbytes has an inference kernel.

    That kernel rounds differently, and first repacks the weight in place. It is given a copy, so
    that evaluating changes neither the shards nor what a checkpoint holds.
    """
    if x.device.type != "cpu" or layer.training or x.requires_grad:
        return type(layer).forward(layer, x, *args, **kwargs)
    twin, weight = copy.copy(layer), layer.weight.data.clone()
    weight.quant_state = copy.copy(layer.weight.quant_state)
    vars(twin).update({_PACKS_FOR_CPU: True, "_parameters": layer._parameters | {"weight": weight}})
    result = type(layer).forward(twin, x, *args, **kwargs)
    layer.compute_dtype, layer.compute_type_is_set = twin.compute_dtype, twin.compute_type_is_set
    return result


def _recomputed(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Recompute `forward` in backward, or autograd may save a whole dequantised weight."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)
