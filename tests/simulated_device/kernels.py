"""The few operators that the CPU's kernels cannot stand in for."""

import warnings

import torch


def register():
    library = torch.library.Library("aten", "IMPL")
    library.impl("native_dropout", dropout, "PrivateUse1")
    library.impl("_cudnn_rnn_flatten_weight", flatten_rnn_weights, "PrivateUse1")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it replaces a kernel
        library.impl(
            "_has_compatible_shallow_copy_type", can_swap_data, "CompositeImplicitAutograd"
        )
    return library


def dropout(x, p, train):
    p = 0 if train is False else p
    keep = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * keep * (1 / (1 - p) if p < 1 else 1), keep


def flatten_rnn_weights(weights, *_):
    """As for cuDNN, each weight is copied into one buffer, and then made a view of that."""
    buffer = torch.cat([weight.flatten() for weight in weights])
    for weight, part in zip(weights, buffer.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight))
    return buffer


def can_swap_data(a, b):
    """Torch lets `a.data = b` cross between the CPU and CUDA, and has a fixed list of devices."""
    with torch._C.DisableTorchFunction():
        return a.layout == b.layout and a.is_meta == b.is_meta and a.is_quantized == b.is_quantized
