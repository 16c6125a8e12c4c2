"""Reproducing the zeros that `nn.TransformerEncoder` leaves at the padded positions of a batch.

For inference, torch's encoder drops those positions by means of nested tensors, and puts zeros
there before its final norm. It skips that fast path if its first layer has a tensor subclass, such
as a sharded parameter. A pooling layer or a decoder would then see other values than in one
process. So a hook writes the zeros, or raises where it cannot give the same result.
"""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from shardtensor import internals
from shardtensor.comm import callsite, process
from shardtensor.errors import UnsupportedError
from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import building, scope
from shardtensor.tensor.base import Sharded, sharded_of

# A float mask at or below this gives an attention weight of zero.
_LARGEST_HARD_MASK = -1000
_ENCODER_AND_LAYER = nn.TransformerEncoder, nn.TransformerEncoderLayer


@process.changes_torch
def install_hook() -> list[process.Undo]:
    """The hook is global, so that a model's pickle does not name it."""
    handle = register_module_forward_hook(_after_forward, with_kwargs=True)
    return [functools.partial(internals.remove_global_forward_hook, handle)]


def _after_forward(module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(module, _ENCODER_AND_LAYER):
        return None
    if isinstance(module, nn.TransformerEncoderLayer):
        return _require_called_with_hooks(module, output)
    if type(module).forward is not nn.TransformerEncoder.forward:
        return None
    if not _has_left_nested_path(module, output):
        return None
    if (padding := _padding_to_nest_by(*args, **kwargs)) is None:
        return None
    is_padded = padding.bool()
    is_at_end = (is_padded[:, :-1] <= is_padded[:, 1:]).all()
    # Nested tensors drop a position entirely, where a small float mask only lowers its weight.
    is_soft = padding.is_floating_point() and (is_padded & (padding > _LARGEST_HARD_MASK)).any()
    if is_soft or not _is_positionwise(module.norm) or not (module.mask_check or is_at_end):
        _refuse(module)
    if is_at_end and not (output.isfinite().all() or _is_finite_where(is_padded, *args, **kwargs)):
        _refuse(module)  # a NaN or inf has spread from a position that nesting would have dropped
    filler = torch.zeros_like(output)
    if module.norm is not None:
        with scope.entered(module.norm):
            filler = module.norm.forward(filler)
    return torch.where((is_padded & is_at_end).unsqueeze(-1), filler, output)


def _require_called_with_hooks(layer: nn.Module, output: Tensor) -> None:
    """From a layer's hook, raise if its encoder needs the zeros but was called without hooks.

    That happens for `encoder.forward(x)`, and for a subclass's `super().forward(x)`.
    """
    frame = None if layer.training else callsite.frame_of(nn.TransformerEncoder.forward.__code__)
    if frame is None or frame.f_back.f_code.co_filename == internals.MODULE_CALL.co_filename:  # type: ignore[union-attr]
        return
    encoder, *arguments = map(frame.f_locals.get, ("self", "src", "mask", "src_key_padding_mask"))
    padding = _padding_to_nest_by(*arguments)  # type: ignore[arg-type]
    if padding is not None and _has_left_nested_path(encoder, output) and padding.any():  # type: ignore[arg-type]
        _refuse(encoder)  # type: ignore[arg-type]


def _is_finite_where(is_padded: Tensor, src: Tensor, *_: object, **__: object) -> bool:
    return bool(src[is_padded].isfinite().all())


def _refuse(encoder: nn.TransformerEncoder) -> NoReturn:
    raise UnsupportedError(
        f"{type(encoder).__name__} is sharded, so it cannot drop padded places by means of nested "
        "tensors, and here its result would differ from one process's. Build it with "
        "enable_nested_tensor=False, which gives the same values in both."
    )


def _is_positionwise(norm: nn.Module | None) -> bool:
    """Whether the norm is known to treat positions separately, and can safely be called again."""
    # Its hooks have already seen the wrong values.
    if norm is not None and internals.has_forward_hooks(norm):
        return False
    if type(norm) is nn.LayerNorm or type(norm) is nn.RMSNorm:
        return len(norm.normalized_shape) == 1
    return norm is None or type(norm) is nn.Identity


def _has_left_nested_path(encoder: nn.TransformerEncoder, activation: Tensor) -> bool:
    """Whether only sharding keeps the encoder from nesting a suitable batch."""
    if not getattr(encoder, "use_nested_tensor", False) or encoder.layers[0].training:
        return False
    # Torch does not nest under a torch-function mode, such as a default device. The mode of
    # `init()` does not count, since one process would not have it.
    if not building.now.ranks and torch.overrides.has_torch_function((activation,)):
        return False
    weights = list(encoder.layers[0].parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))
        and any(isinstance(sharded_of(weight), Sharded) for weight in weights)
    )


def _padding_to_nest_by(
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor | None:
    """The padding mask, if the other arguments of the call would let torch nest the batch."""
    is_recorded = torch.is_grad_enabled() and src.requires_grad
    return None if mask is not None or src.dim() != 3 or is_recorded else src_key_padding_mask
