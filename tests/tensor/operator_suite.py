"""Running one entry of torch's own operator suite on sharded inputs and on plain ones."""

import contextlib
import functools
import itertools
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_map
from twins import whole

import shardtensor

# Their results are uninitialised memory.
_UNDEFINED_VALUES = ("empty", "new_empty", "resize_", "resize_as_")


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    named = {f"{op.name}.{op.variant_test_name}".rstrip("."): op for op in op_db}
    return {name: op for name, op in named.items() if torch.float32 in op.supported_dtypes("cpu")}


def names():
    return list(operators())


def check(name, most_samples, device="cpu"):
    """Returns what was wrong, and the variants that were refused with a `ShardError`."""
    op, wrong, refused = operators()[name], [], set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", torch.float32))
        samples = [sample.transform(functools.partial(_moved, device)) for sample in samples]
        step = max(len(samples) // most_samples, 1)
        for number, sample in itertools.islice(enumerate(samples), 0, None, step):
            for variant, call, mode, only_first in _variants(op):
                try:
                    _compare(op, call, (sample.input, sample.args, sample.kwargs), mode, only_first)
                except shardtensor.ShardError:
                    refused.add(variant)
                except Exception as error:
                    wrong.append(f"{name}, sample {number}, {variant}: {error!r:.300}")
    return wrong, refused


def _moved(device, value):
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.to(device) if is_dense else value


def _variants(op):
    def with_out(prepare, first, *args, **kwargs):
        plain_first, plain_args, plain_kwargs = tree_map(_plain, (first, args, kwargs))
        shapes = op.op(plain_first, *plain_args, **plain_kwargs)
        out = tree_map(
            lambda t: prepare(torch.zeros_like(t)),
            tuple(shapes) if isinstance(shapes, tuple) else shapes,
        )
        torch.manual_seed(1)
        op.op(first, *args, **kwargs, out=out)
        return out

    def simply(function):
        return lambda prepare, *args, **kwargs: function(*args, **kwargs)

    yield "functional", simply(op.op), contextlib.nullcontext, False
    yield "first sharded", simply(op.op), contextlib.nullcontext, True
    yield "inference_mode", simply(op.op), torch.inference_mode, False
    if op.inplace_variant:
        yield "in place", simply(op.inplace_variant), contextlib.nullcontext, False
        yield "in place, first sharded", simply(op.inplace_variant), torch.inference_mode, True
    if op.supports_out:
        yield "out=", with_out, contextlib.nullcontext, False
        yield (
            "plain out=",
            lambda _, *a, **k: with_out(_copy, *a, **k),
            contextlib.nullcontext,
            False,
        )


def _plain(value):
    return whole(value).clone() if isinstance(value, torch.Tensor) else value


def _copy(value):
    """A copy with the same offset in the same storage, which `as_strided` can see."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.clone()
    return (
        _storage_of(value).clone().as_strided(value.shape, value.stride(), value.storage_offset())
    )


def _shard(value):
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return _copy(value)
    if value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes:
        return shardtensor.shard(value.detach()).as_strided(value.shape, value.stride())
    return shardtensor.shard(_storage_of(value)).as_strided(
        value.shape, value.stride(), value.storage_offset()
    )


def _storage_of(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def _compare(op, call, inputs, mode, only_first):
    def outcome(prepare, prepare_rest):
        first, (args, kwargs) = tree_map(prepare, inputs[0]), tree_map(prepare_rest, inputs[1:])
        torch.manual_seed(1)
        with mode():
            result = call(prepare, first, *args, **kwargs)
        return tree_flatten((result, first, args, kwargs))[0]

    try:
        expected = outcome(_copy, _copy)
    except Exception:
        return  # the sample does not suit this variant
    actual = outcome(_shard, _copy if only_first else _shard)
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        if isinstance(want, torch.Tensor):
            assert (got.shape, got.dtype, got.layout) == (want.shape, want.dtype, want.layout)
            if not op.name.startswith(_UNDEFINED_VALUES) and not want.is_meta:
                torch.testing.assert_close(whole(got), want, equal_nan=True)
        else:
            assert got == want or (got != got and want != want)
