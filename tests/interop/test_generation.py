"""Every way of generating gives the plain model's tokens, however the ranks' answers differ."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from causal_models import causal_twins, tokens, with_lora
from ranks import on_every_device, on_ranks
from torch import nn
from twins import assert_close, both_ways

import shardtensor
from shardtensor.comm import rounds
from shardtensor.tensor import remote

WAYS = {
    "greedy": lambda _: {},
    "sampling": lambda _: {"do_sample": True},
    "beams": lambda _: {"num_beams": 2},
    "static cache": lambda _: {"cache_implementation": "static"},
    "prompt lookup": lambda _: {"prompt_lookup_num_tokens": 2},
    "assistant": lambda assistant: {"assistant_model": assistant},
}


def pairs(wrapped, kind="llama"):
    """A model and its assistant, sharded and plain."""
    sizes = {"initializer_range": 0.5, "pad_token_id": 0}
    both = causal_twins(kind, **sizes), causal_twins(kind, **sizes, num_hidden_layers=1)
    ours, theirs = zip(*both, strict=True)
    return [shardtensor.wrap(model) if wrapped else model for model in ours], theirs


def generate(model, prompt, **options):
    """The tokens, and the next random number. Nothing may go the slow way of a lone reader."""
    torch.manual_seed(1)
    with (
        mock.patch.object(rounds, "_PATIENCE_FOR_EACH", 30),
        mock.patch.object(remote, "fetch", side_effect=AssertionError("a rank has read alone")),
    ):
        return model.generate(prompt, **options).tolist(), torch.rand(1).item()


@pytest.mark.parametrize("way", WAYS)
@both_ways
@on_ranks(3)
def test_a_rank_that_ends_early_gets_the_plain_tokens(wrapped, way):
    ours, theirs = pairs(wrapped)
    rank = dist.get_rank()
    prompt = tokens(rank)[:1]
    first = theirs[0].generate(prompt, max_new_tokens=1)[0, -1].item()
    limits = {"max_new_tokens": 3 + 2 * rank, "eos_token_id": 100 if rank else first}
    got, want = (
        generate(model, prompt, **limits, **WAYS[way](assistant))
        for model, assistant in (ours, theirs)
    )
    assert got == want


@on_every_device(2)
def test_a_rank_that_has_finished_does_not_run_on_into_its_cache_or_past_the_last_position():
    (model, _), (dense, _) = pairs(True, "gpt2")
    prompt = torch.full((1, 62 - 57 * dist.get_rank()), 5)
    caches = [transformers.DynamicCache() for _ in range(2)]
    got, want = (
        generate(twin, prompt, max_new_tokens=2 + 6 * dist.get_rank(), cache=cache)
        for twin, cache in zip((model, dense), caches, strict=True)
    )
    assert got == want
    assert_close(*(cache.layers[0].keys for cache in caches))


class Chat(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, prompt, **options):
        return self.model.generate(prompt, **options)


@pytest.mark.parametrize(
    "form", ["adapter", "copy", "pickle", "in a forward", "on a part of the world"]
)
@on_ranks(3)
def test_other_forms_of_a_model_generate_so_too(form):
    model, dense = causal_twins()
    rank = dist.get_rank()
    prompt, options = tokens(rank), {"max_new_tokens": 2 + 2 * rank}
    want = generate(dense, prompt, **options)
    if form == "in a forward":
        assert shardtensor.wrap(Chat(model))(prompt, **options).tolist() == want[0]
        return
    if form == "adapter":
        model = shardtensor.wrap(with_lora(model)).eval()
        want = generate(model, prompt, **options, synced_gpus=True)
    elif form == "copy":
        original, model = model, copy.deepcopy(model)
        original.lm_head.weight.data.zero_()
    elif form == "pickle":
        torch.save(model, file := io.BytesIO())
        model = shardtensor.shard(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    else:
        model = (
            shardtensor.shard(copy.deepcopy(dense), dist.new_group([0, 1])) if rank < 2 else None
        )
        if model is None:
            dist.new_group([0, 1])
            return
    assert generate(model, prompt, **options) == want


@on_ranks(2)
def test_one_rank_generates_alone_and_an_error_on_one_lets_the_other_finish():
    model, dense = causal_twins()
    prompt, rank = tokens(0), dist.get_rank()
    want = dense.generate(prompt, max_new_tokens=3)
    with shardtensor.gathered(model):
        assert rank or torch.equal(model.generate(prompt, max_new_tokens=3), want)
    assert rank or torch.equal(model.generate(prompt, max_new_tokens=3), want)
    shardtensor.wrap(model)(prompt)
    if rank:
        with pytest.raises(ValueError, match="no_such_option"):
            model.generate(prompt, no_such_option=1)
    else:
        assert torch.equal(model.generate(prompt, max_new_tokens=3), want)
