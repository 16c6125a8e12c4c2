"""The zeros that `nn.TransformerEncoder` leaves at the padded places of a batch.

For inference, torch's encoder drops those places by means of nested tensors, and puts zeros there
before its last norm. It does not if its first layer has a tensor subclass, such as a sharded
parameter. A pooling or a decoder would then see other values than in one process, so a hook writes
them.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from shardtensor.internals import Args, Kwargs
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, behind


@functools.cache
def install_hook() -> None:
    """The hook is global, so that a model's pickle does not name it."""
    register_module_forward_hook(_after_forward, with_kwargs=True)


def _after_forward(module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(module, nn.TransformerEncoder):
        return None
    if not _has_left_nested_path(module):
        return None
    if type(module).forward is not nn.TransformerEncoder.forward:  # it may or may not call that
        warnings.warn(
            f"{type(module).__name__} is sharded, so nn.TransformerEncoder.forward would not give "
            "it zeros at padded places, as it does in one process. Build it with "
            "enable_nested_tensor=False, which gives the same values in both.",
            stacklevel=2,
        )
        return None
    is_dropped = _dropped_places(*args, **kwargs)
    if is_dropped is None:
        return None
    filler = torch.zeros_like(output)
    if module.norm is not None:
        with scope.entered(module.norm):
            filler = module.norm.forward(filler)  # the user's hooks have seen the real call
    return torch.where(is_dropped.unsqueeze(-1), filler, output)


def _has_left_nested_path(encoder: nn.TransformerEncoder) -> bool:
    """Whether only sharding keeps the encoder from nesting a suitable batch."""
    if not getattr(encoder, "use_nested_tensor", False) or encoder.layers[0].training:
        return False
    weights = list(encoder.layers[0].parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and not torch.is_autocast_enabled()
        and not (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights))
        and any(isinstance(behind(weight), Sharded) for weight in weights)
    )


def _dropped_places(
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor | None:
    """What torch would drop from a call with these arguments: padding, if all is at the end."""
    is_recorded = torch.is_grad_enabled() and src.requires_grad
    if src_key_padding_mask is None or mask is not None or src.dim() != 3 or is_recorded:
        return None
    is_padded = src_key_padding_mask.bool()
    return is_padded & (is_padded[:, :-1] <= is_padded[:, 1:]).all()
