import copy
import json
import os
import shutil
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from causal_models import Causal, causal_twins, tensor_parallel, tiny_causal, tokens, with_lora
from loops import sgd_step
from ranks import on_accelerators, on_every_device, on_ranks
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from twins import (
    assert_close,
    assert_cut,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    both_ways,
    no_gather,
    tiny_config,
)

import shardtensor


def publish(folder, kind="llama", form="one file", **overrides):
    if dist.get_rank() == 0:
        model = tiny_causal(kind, **overrides)
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(folder, max_shard_size="5KB" if form == "several files" else "1GB")
        if form == "pickle":
            os.remove(folder / "model.safetensors")
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
    dist.barrier()


def loss(model, rank):
    return model(tokens(rank), labels=tokens(rank)).loss


@pytest.mark.parametrize(
    ("kind", "form", "dtype"),
    [
        ("llama", "one file", "auto"),
        ("gpt2", "several files", torch.bfloat16),
        ("gpt2", "pickle", "auto"),
        ("mixtral", "several files", torch.float16),
    ],
    ids=str,
)
@on_ranks(3)
def test_both_ways_of_loading_give_the_plain_model(kind, form, dtype, tmp_path):
    publish(tmp_path, kind, form)
    dense = Causal.from_pretrained(tmp_path, dtype=dtype)
    with no_gather():
        lean = shardtensor.hf.from_pretrained(Causal, tmp_path, dtype=dtype)
        with shardtensor.init():
            stock = Causal.from_pretrained(tmp_path, dtype=dtype)
    for model in (lean, stock):
        assert_cut(model)
        assert_same_state(model, dense)
        assert_close(model(tokens(0)).logits, dense(tokens(0)).logits)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (kind == "gpt2")
        assert (model.generation_config.max_new_tokens, model.name_or_path) == (7, str(tmp_path))
        assert model.num_parameters() == dense.num_parameters()


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@on_ranks(2)
def test_a_rank_reads_only_its_rows(kind, tmp_path):
    def bytes_read():
        with open("/proc/self/io") as counters:
            return int(counters.readline().split()[1])

    if not os.path.exists("/proc/self/io"):
        return
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 4}
    publish(tmp_path, kind, **sizes)
    shardtensor.hf.from_pretrained(Causal, tmp_path)  # imports what it needs
    before = bytes_read()
    shardtensor.hf.from_pretrained(Causal, tmp_path, dtype=torch.bfloat16)
    assert 0.45 < (bytes_read() - before) / (tmp_path / "model.safetensors").stat().st_size < 0.55


@on_ranks(2)
def test_a_new_head_gets_the_single_process_values(tmp_path):
    publish(tmp_path, "bert", is_decoder=True)
    classifier = transformers.AutoModelForSequenceClassification
    torch.manual_seed(1)
    dense = classifier.from_pretrained(tmp_path, num_labels=5)
    torch.manual_seed(1)
    model = shardtensor.hf.from_pretrained(classifier, tmp_path, num_labels=5)
    assert_cut(model)
    assert_same_state(model, dense)


@on_ranks(2)
def test_what_cannot_be_loaded_is_refused_by_name(tmp_path):
    with pytest.raises(shardtensor.CheckpointError, match=r"no config\.json"):
        shardtensor.hf.from_pretrained(Causal, tmp_path)
    dist.barrier()
    publish(tmp_path)
    with pytest.raises(shardtensor.UnsupportedError, match=r"proj\.\w+ .* quantised by BitNet"):
        config = tiny_config("llama", intermediate_size=24)
        config.quantization_config = {"quant_method": "bitnet"}
        shardtensor.hf.from_pretrained(Causal, tmp_path, config=config)
    dist.barrier()
    os.truncate(tmp_path / "model.safetensors", 9000)
    with pytest.raises(shardtensor.CheckpointError, match="truncated"):
        shardtensor.hf.from_pretrained(Causal, tmp_path)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(3)
def test_resizing_the_embeddings(tied, inside):
    model, dense = causal_twins(tie_word_embeddings=tied)
    torch.manual_seed(1)
    dense.resize_token_embeddings(110)
    torch.manual_seed(1)
    with shardtensor.init(enabled=inside):
        model.resize_token_embeddings(110)
    assert_cut(model if inside else shardtensor.shard(model))
    assert_same_state(model, dense, assert_close)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("reentrant", [False, True])
@both_ways
@on_ranks(2)
def test_gradient_checkpointing(wrapped, reentrant):
    model, dense = causal_twins()
    model.train().activation_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        backward_twins(shardtensor.wrap(model) if wrapped else model, dense, loss)
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@on_ranks(3)
def test_plain_transformers_loads_what_is_saved(kind, tmp_path):
    model, dense = causal_twins(kind)
    shardtensor.hf.save_pretrained(model, tmp_path, dtype=torch.bfloat16, max_shard_size="5KB")
    assert_same_state(Causal.from_pretrained(tmp_path), copy.deepcopy(dense).bfloat16())
    dist.barrier()
    shardtensor.hf.save_pretrained(model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert_same_state(Causal.from_pretrained(tmp_path), dense)
    dist.barrier()
    dense.save_pretrained(tmp_path / "plain")
    if dist.get_rank() == 0:
        assert set(load_file(tmp_path / "model.safetensors")) == set(
            load_file(tmp_path / "plain" / "model.safetensors")
        )


@on_ranks(2)
def test_the_models_own_save_works_on_one_rank(tmp_path):
    model, dense = causal_twins()
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path)
        assert_same_state(type(dense).from_pretrained(tmp_path), dense)
    with pytest.raises(shardtensor.CheckpointError, match="Could not save"):
        shardtensor.hf.save_pretrained(model, os.devnull)


@pytest.mark.parametrize("limit", ["5KB", "1GB"])
@on_ranks(2)
def test_a_save_that_fails_while_its_files_move_in_leaves_the_earlier_model(limit, tmp_path):
    model, dense = causal_twins()
    shardtensor.hf.save_pretrained(model, tmp_path, max_shard_size=limit)
    if dist.get_rank() == 0:  # no file can take the place of a folder
        os.remove(tmp_path / "generation_config.json")
        os.mkdir(tmp_path / "generation_config.json")
    dist.barrier()
    before = sorted(os.listdir(tmp_path))
    dist.barrier()
    model.lm_head.weight.data.zero_()
    with pytest.raises(shardtensor.CheckpointError, match="back in place"):
        shardtensor.hf.save_pretrained(model, tmp_path, max_shard_size=limit)
    dist.barrier()
    assert sorted(os.listdir(tmp_path)) == before
    assert_same_state(Causal.from_pretrained(tmp_path), dense)


@pytest.mark.parametrize("dora", [False, True])
@on_ranks(2)
def test_lora_trains_saves_and_merges(dora, tmp_path):
    model, dense = (with_lora(twin, use_dora=dora) for twin in causal_twins())
    shardtensor.wrap(model)
    for _ in range(2):
        backward_twins(model, dense, loss)
        sgd_step(model, dense, lr=1, clears=False)
    if dist.get_rank() == 0:
        model.save_pretrained(tmp_path / "own")
    shardtensor.hf.save_pretrained(model, tmp_path)
    for folder in (tmp_path, tmp_path / "own"):
        torch.manual_seed(0)
        assert_same_state(
            peft.PeftModel.from_pretrained(causal_twins()[1], folder), dense, assert_close
        )
    merged = model.merge_and_unload()
    assert_cut(merged)
    assert_same_state(merged, dense.merge_and_unload(), assert_close)
    assert_close(merged(tokens(0)).logits, dense(tokens(0)).logits)


@on_ranks(2)
def test_pissa_is_saved_as_a_plain_lora(tmp_path):
    model, dense = (with_lora(twin, init_lora_weights="pissa") for twin in causal_twins())
    savers = shardtensor.hf.save_pretrained, peft.PeftModel.save_pretrained
    folders = tmp_path / "sharded", tmp_path / f"plain{dist.get_rank()}"
    for twin, save, folder in zip((model, dense), savers, folders, strict=True):
        twin.peft_config["default"].init_lora_weights = True
        save(twin, f"{folder}-start")
    backward_twins(shardtensor.wrap(model).train(), dense, loss)
    for twin, save, folder in zip((model, dense), savers, folders, strict=True):
        torch.optim.SGD(twin.parameters(), lr=1).step()
        save(twin, folder, path_initial_model_for_weight_conversion=f"{folder}-start")
    torch.testing.assert_close(*(peft.load_peft_weights(str(folder), "cpu") for folder in folders))
    assert all(module.training for module in model.modules())
    assert_cut(model)


@pytest.mark.parametrize("form", ["named weights", "generation in config", "adapter", "subfolder"])
@on_ranks(2)
def test_a_folder_loads_as_it_does_in_transformers(form, tmp_path):
    folder = tmp_path / "inner" if form == "subfolder" else tmp_path
    publish(folder, "gpt2" if form != "adapter" else "llama")
    if dist.get_rank() == 0:
        config = json.loads((folder / "config.json").read_text())
        if form == "named weights":
            other = {k: v + 1 for k, v in load_file(folder / "model.safetensors").items()}
            save_file(other, folder / "other.safetensors")
            config["transformers_weights"] = "other.safetensors"
        elif form == "generation in config":
            config["num_beams"] = 4
            os.remove(folder / "generation_config.json")
        elif form == "adapter":
            with_lora(Causal.from_pretrained(folder), init_lora_weights=False).save_pretrained(
                folder
            )
        (folder / "config.json").write_text(json.dumps(config))
    dist.barrier()
    options = {"subfolder": "inner", "resid_pdrop": 0.5} if form == "subfolder" else {}
    dense = Causal.from_pretrained(tmp_path, **options)
    for model_class in (Causal, type(dense)):
        model = shardtensor.hf.from_pretrained(model_class, tmp_path, **options)
        assert type(model) is type(dense)
        assert_cut(model)
        assert_same_state(model, dense)
        assert model.config.to_dict() == dense.config.to_dict()
        assert model.generation_config == dense.generation_config


@pytest.mark.parametrize("form", ["one file", "pickle"])
@on_ranks(2)
def test_a_lazy_model_does_not_take_the_values_of_a_later_file(form, tmp_path):
    publish(tmp_path / "first", form=form)
    publish(tmp_path / "second", form=form)
    model = shardtensor.hf.from_pretrained(Causal, tmp_path / "first", lazy=True)
    if dist.get_rank() == 0:  # in place, as `cp` does
        shutil.copytree(tmp_path / "second", tmp_path / "first", dirs_exist_ok=True)
    dist.barrier()
    with pytest.raises(shardtensor.CheckpointError, match="has changed"):
        shardtensor.materialize(model)


@on_ranks(2)
def test_views_in_a_pickle_load_right(tmp_path):
    publish(tmp_path, form="pickle")
    state = torch.load(tmp_path / "pytorch_model.bin")
    dist.barrier()
    if dist.get_rank() == 0:
        forms = (
            lambda t: torch.stack([t + 1, t])[1],
            lambda t: t.t().contiguous().t(),
            lambda t: torch.stack([t + 1, t], -1)[..., 1],
        )
        views = {key: forms[at % 3](t) for at, (key, t) in enumerate(state.items())}
        torch.save(views, tmp_path / "pytorch_model.bin")
    dist.barrier()
    model = shardtensor.hf.from_pretrained(Causal, tmp_path)
    torch.testing.assert_close(shardtensor.full_state_dict(model), state, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["fsdp2", "tensor parallel", "stages"])
@on_every_device(4)
def test_a_model_in_any_layout_is_saved_whole(layout, tmp_path):
    model, dense = causal_twins(tie_word_embeddings=layout == "fsdp2")
    if layout == "fsdp2":
        shardtensor.to_fsdp2(model)(tokens(0))
    elif layout == "tensor parallel":
        model = tensor_parallel(dense)
    else:
        model, stage = copy.deepcopy(dense), dist.get_rank() // 2
        model.model.layers[1 - stage] = None
        setattr(*((model.model, "embed_tokens") if stage else (model, "lm_head")), None)
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))["dp"])
    shardtensor.hf.save_pretrained(model, tmp_path, max_shard_size="8KB")
    loaded, report = Causal.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert_same_state(loaded, dense)
    if layout == "stages":
        dist.barrier()
        model.model.norm.weight.data.add_(stage)
        with pytest.raises(shardtensor.CheckpointError, match=r"different values of model\.norm"):
            shardtensor.hf.save_pretrained(model, tmp_path)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@on_accelerators(2)
def test_loading_to_a_device_is_the_stock_load_and_a_move(kind, lazy, device, tmp_path):
    publish(tmp_path, kind)
    with_new_head = transformers.AutoModelForSequenceClassification
    torch.manual_seed(0)
    dense = with_new_head.from_pretrained(tmp_path).to(device)
    torch.manual_seed(0)
    model = shardtensor.hf.from_pretrained(with_new_head, tmp_path, device=device, lazy=lazy)
    assert all(p.is_materialized != lazy for p in model.parameters())
    assert {t.device for t in (*model.parameters(), *model.buffers())} == {dense.device}
    assert_same_state(model, dense)


@on_accelerators(2)
def test_a_default_device_is_where_weights_are_loaded_and_drawn(device, tmp_path):
    publish(tmp_path)
    with_new_head, loaded = transformers.AutoModelForSequenceClassification, []
    for load in (
        partial(shardtensor.hf.from_pretrained, with_new_head),
        with_new_head.from_pretrained,
    ):
        torch.manual_seed(0)
        with torch.device(device):
            loaded.append(load(tmp_path))
    assert loaded[0].device.type == device
    assert_same_state(*loaded)
