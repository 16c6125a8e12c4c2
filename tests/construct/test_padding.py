"""`nn.TransformerEncoder` on padded batches, where torch chooses a path by the weights' type."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from twins import assert_close, assert_same_gradients, backward_twins, build_twins, wrapped_twins

import shardtensor

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors is in prototype")


def encoder(kind=nn.TransformerEncoder, **options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return kind(layer, 3, **options)


def padded_batch(rank):
    x = torch.randn(3, 5, 8, generator=torch.Generator().manual_seed(rank))
    return x, torch.arange(5) >= torch.tensor([[5], [3], [1]])


@pytest.mark.parametrize("way", ["unwrapped", "wrapped", "one unit", "compiled"])
@on_ranks(2)
def test_a_decoder_that_looks_at_padded_places_sees_what_it_would_in_one_process(way):
    model, dense = build_twins(lambda: nn.Transformer(8, 2, 2, 1, 16, batch_first=True).eval())
    if way != "unwrapped":
        shardtensor.wrap(model, units=[] if way == "one unit" else None)
    for layer in model.encoder.layers if way == "compiled" else ():
        layer.compile(backend="eager")
    x, padding = padded_batch(dist.get_rank())
    if dist.get_rank() == 1:  # torch then takes its other path, on this rank alone
        padding = padding.flip(1)
    with torch.no_grad():
        assert_close(*(twin(x, x, src_key_padding_mask=padding) for twin in (model, dense)))


@contextlib.contextmanager
def without_fast_paths():
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


@on_ranks(2)
def test_padded_places_are_zero_exactly_where_they_are_in_one_process():
    model, dense = wrapped_twins(encoder)
    x, padding = padded_batch(0)

    def are_zero(context, **options):
        with context:
            got, want = (t(x, src_key_padding_mask=padding, **options) for t in (model, dense))
        assert_close(got, want)
        return not got[padding].any()

    assert not are_zero(torch.no_grad())
    model.eval(), dense.eval()
    assert are_zero(torch.no_grad()) and are_zero(torch.inference_mode())
    assert not are_zero(torch.enable_grad())
    assert not are_zero(without_fast_paths())
    assert not are_zero(torch.no_grad(), mask=torch.ones(5, 5, dtype=torch.bool).triu(1))
    model.requires_grad_(False), dense.requires_grad_(False)
    assert are_zero(torch.enable_grad())
    assert not are_zero(torch.device("cpu"))
    with torch.device("cpu"):  # a plain model leaves the path under any mode, and is left alone
        assert dense(x, src_key_padding_mask=padding)[padding].all()
    model.use_nested_tensor = dense.use_nested_tensor = False
    assert not are_zero(torch.no_grad())


def shifted_norm():
    norm = nn.LayerNorm(8)
    nn.init.normal_(norm.bias)
    return norm


@pytest.mark.parametrize("way", ["unwrapped", "wrapped", "norm as a unit"])
@on_ranks(2)
def test_the_last_norm_learns_from_the_zeros_of_frozen_layers(way):
    model, dense = build_twins(lambda: encoder(norm=shifted_norm()).eval())
    model.layers.requires_grad_(False), dense.layers.requires_grad_(False)
    if way != "unwrapped":
        shardtensor.wrap(model, units=None if way == "wrapped" else [*model.layers, model.norm])

    def loss(twin, rank):
        x, padding = padded_batch(rank)
        return twin(x, None, padding).square().mean()

    backward_twins(model, dense, loss)
    assert_same_gradients(model, dense)
    with torch.no_grad():
        assert_close(*(loss(twin, dist.get_rank()) for twin in (model, dense)))


class Looping(nn.TransformerEncoder):
    def forward(self, x, padding):
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x


@on_ranks(2)
def test_a_forward_that_never_nests_is_left_alone_and_one_that_no_hook_sees_is_refused():
    model, dense = build_twins(lambda: encoder(Looping).eval())
    x, padding = padded_batch(0)
    with torch.no_grad():
        assert_close(model(x, padding), dense(x, padding))
        nn.TransformerEncoder.forward(model, x)
        with pytest.raises(
            shardtensor.UnsupportedError, match=r"Looping.*enable_nested_tensor=False"
        ):
            nn.TransformerEncoder.forward(model, x, src_key_padding_mask=padding)
        with pytest.raises(shardtensor.UnsupportedError, match="enable_nested_tensor=False"):
            spoiled = x.masked_fill(padding[..., None], torch.nan)
            shardtensor.shard(encoder().eval())(spoiled, src_key_padding_mask=padding)


@on_ranks(2)
def test_what_zeros_cannot_make_up_for_is_refused():
    hooked = nn.LayerNorm(8)
    hooked.register_forward_hook(lambda *_: None)
    x, padding = padded_batch(0)
    for options, mask in [
        ({"norm": nn.BatchNorm1d(5)}, padding),
        ({"norm": nn.LayerNorm([5, 8])}, padding),
        ({"mask_check": False}, padding.flip(1)),
        ({}, padding.float()),
        ({"norm": hooked}, padding),
    ]:
        model = shardtensor.shard(encoder(**options))
        model.layers.eval()
        with (
            torch.no_grad(),
            pytest.raises(shardtensor.UnsupportedError, match="nested_tensor=False"),
        ):
            model(x, src_key_padding_mask=mask)
        assert getattr(model.norm, "num_batches_tracked", 1) == 1
