"""What a person sees of a job: in `summary()`, in torch's profiler, and from a worker's start."""

import re

import pytest
import torch
import transformers
from ranks import on_ranks
from torch import nn
from twins import batch, build_twins, linears, tiny_config

import shardtensor


def blocks():
    model = linears(3, 16, bias=False)
    model.gain = nn.Parameter(torch.tensor(1.0))
    return model


@on_ranks(2)
def test_a_summary_begins_with_units_memory_and_traffic():
    model = shardtensor.wrap(build_twins(blocks)[0], keep_gathered=1024)
    for _ in range(2):
        model(batch(0, width=16)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    units, held, whole, sent, _, heading, *_ = shardtensor.summary(model).splitlines()
    assert units == "Units: 4. The largest is 0, with 1 KiB when gathered."
    assert "1.5 KiB of parameters and 1.5 KiB of gradients, and 1 KiB in 1 kept units" in held
    assert whole == "Whole on each rank, since they are scalars: gain (4 B)."
    # Half of each unit for 3 gathers in forward, 2 in backward and 3 reductions.
    assert sent.startswith("It sent 4 KiB in the last step") and "parameter" in heading


@on_ranks(2)
def test_a_summary_counts_memory_that_exists_and_every_optimizer_of_a_step():
    with shardtensor.init(lazy=True):
        model = linears(2, 16, bias=False)
        model[1].weight = nn.Parameter(model[0].weight.data)
        model.register_buffer("table", torch.zeros(512).expand(64, 512))
    assert "holds 0 B of parameters" in shardtensor.summary(shardtensor.wrap(model))
    with shardtensor.gathered(model):
        assert "1 KiB when gathered" in shardtensor.summary(model)
    for _ in range(2):
        model(batch(0, width=16)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    model.register_buffer("edges", torch.eye(2).to_sparse())
    model.register_buffer("blank", torch.empty(512, device="meta"))
    model.register_buffer("later", nn.UninitializedBuffer())
    before = shardtensor.summary(model)
    assert "holds 512 B of parameters" in before and "buffers: table, edges (2 KiB)" in before
    torch.optim.Muon(model[0].parameters()).step()
    sent = [float(re.search(r"sent (\S+) KiB", s)[1]) for s in (before, shardtensor.summary(model))]
    assert sent[0] < sent[1]
    model[0].weight.full_tensor()
    assert "and 512 B since" in shardtensor.summary(model)


@on_ranks(2)
def test_a_forked_worker_that_reads_a_weight_is_told_why_it_cannot():
    table, _ = build_twins(lambda: nn.Embedding(4, 4).requires_grad_(False))
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
    loader = torch.utils.data.DataLoader([0], collate_fn=lambda _: table.weight.sum(), **options)
    with pytest.raises(shardtensor.UnsupportedError, match=r"forked from rank .* DataLoader"):
        next(iter(loader))
    assert table.weight.isfinite().all()


@on_ranks(2)
def test_transfers_and_waits_have_their_units_name_in_the_profiler():
    model = shardtensor.wrap(build_twins(blocks)[0])
    with torch.profiler.profile() as profile:
        model(batch(0, width=16)).sum().backward()
    names = {event.name for event in profile.events()}
    for action in ("gather 1 in forward", "gather 1 in backward", "average the gradients of 1"):
        assert {f"shardtensor: start to {action}", f"shardtensor: wait to {action}"} <= names


@on_ranks(2)
def test_a_spawned_worker_whose_collator_holds_the_model_names_the_remedy():
    with shardtensor.init():
        model = transformers.T5ForConditionalGeneration(tiny_config("t5"))
    collator = transformers.DataCollatorForSeq2Seq(None, shardtensor.wrap(model))
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": collator}
    with pytest.raises(shardtensor.UnsupportedError, match=r"DataLoader.*collator.*meta"):
        iter(torch.utils.data.DataLoader([0], **options))
