import copy
import importlib.util
import json
import os

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import on_ranks
from twins import (
    assert_close,
    assert_cut,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    build_twins,
    no_gather,
    tiny_config,
)

import shardtensor
from shardtensor import ShardedTensor

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
Causal = transformers.AutoModelForCausalLM


def twins(kind="llama", **overrides):
    return build_twins(lambda: Causal.from_config(tiny_config(kind, **overrides)).eval())


def publish(folder, kind="llama", form="one file", **overrides):
    if dist.get_rank() == 0:
        model = Causal.from_config(tiny_config(kind, **overrides))
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(folder, max_shard_size="5KB" if form == "several files" else "1GB")
        if form == "pickle":
            os.remove(folder / "model.safetensors")
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
    dist.barrier()


def tokens(rank):
    return torch.randint(3, 100, (2, 6 + rank), generator=torch.Generator().manual_seed(rank))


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
    with pytest.raises(shardtensor.CheckpointError, match=r"no model\.safetensors"):
        shardtensor.hf.from_pretrained(Causal, tmp_path)
    dist.barrier()
    publish(tmp_path)
    with pytest.raises(shardtensor.UnsupportedError, match="quantization_config"):
        shardtensor.hf.from_pretrained(
            Causal, tmp_path, quantization_config={"quant_method": "fp8"}
        )
    with pytest.raises(shardtensor.UnsupportedError, match="quantised"), shardtensor.init():
        model = Causal.from_pretrained(tmp_path)
        model.hf_quantizer = object()  # as transformers marks a model that it has quantised
    dist.barrier()
    os.truncate(tmp_path / "model.safetensors", 9000)
    with pytest.raises(shardtensor.CheckpointError, match="truncated"):
        shardtensor.hf.from_pretrained(Causal, tmp_path)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@on_ranks(3)
def test_resizing_the_embeddings(tied, inside):
    model, dense = twins(tie_word_embeddings=tied)
    torch.manual_seed(1)
    dense.resize_token_embeddings(110)
    torch.manual_seed(1)
    with shardtensor.init(enabled=inside):
        model.resize_token_embeddings(110)
    assert_cut(model if inside else shardtensor.shard(model))
    assert_same_state(model, dense, assert_close)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@on_ranks(2)
def test_gradient_checkpointing(wrapped, reentrant):
    model, dense = twins()
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        backward_twins(shardtensor.wrap(model) if wrapped else model, dense, loss)
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("wrapped", [False, True])
@on_ranks(2)
def test_ranks_generate_from_their_own_prompts_for_their_own_lengths(wrapped):
    model, dense = twins()
    model = shardtensor.wrap(model) if wrapped else model
    prompt, options = tokens(dist.get_rank()), {"max_new_tokens": 2 + 4 * dist.get_rank()}
    assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))
    with shardtensor.gathered(model):
        if dist.get_rank() == 0:
            assert torch.equal(model.generate(prompt, **options), dense.generate(prompt, **options))


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
@on_ranks(3)
def test_plain_transformers_loads_what_is_saved(kind, tmp_path):
    from safetensors.torch import load_file

    model, dense = twins(kind)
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
def test_the_models_own_save_says_what_to_use(tmp_path):
    model, _ = twins()
    with pytest.raises(shardtensor.UnsupportedError, match=r"shardtensor\.hf\.save_pretrained"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    with pytest.raises(shardtensor.CheckpointError, match="Could not save"):
        shardtensor.hf.save_pretrained(model, os.devnull)


@pytest.mark.parametrize("limit", ["5KB", "1GB"])
@on_ranks(2)
def test_a_save_that_fails_while_its_files_move_in_leaves_the_earlier_model(limit, tmp_path):
    model, dense = twins()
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


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    )


@pytest.mark.parametrize("dora", [False, True])
@on_ranks(2)
def test_lora_trains_saves_and_merges(dora, tmp_path):
    model, dense = (with_lora(twin, use_dora=dora) for twin in twins())
    shardtensor.wrap(model)
    for _ in range(2):
        backward_twins(model, dense, loss)
        for twin in (model, dense):
            torch.optim.SGD(twin.parameters(), lr=1).step()
    with pytest.raises(shardtensor.UnsupportedError):
        model.save_pretrained(tmp_path / "own")
    shardtensor.hf.save_pretrained(model, tmp_path)
    torch.manual_seed(0)
    assert_same_state(peft.PeftModel.from_pretrained(twins()[1], tmp_path), dense, assert_close)
    merged = model.merge_and_unload()
    assert_cut(merged)
    assert_same_state(merged, dense.merge_and_unload(), assert_close)
    assert_close(merged(tokens(0)).logits, dense(tokens(0)).logits)


def train(folder, kind, resume=None, lora=False, **options):
    class Counting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.calls = getattr(self, "calls", 0) + 1
            return super().compute_loss(*args, **kwargs)

    class Combined(shardtensor.hf.Trainer, Counting):
        pass

    model, dense = twins()
    model = dense if kind == "plain" else model
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 100, (48, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=4,
        learning_rate=0.01,
        logging_steps=1,
        per_device_train_batch_size=6 // dist.get_world_size(),
        gradient_accumulation_steps=2,
        report_to=[],
        disable_tqdm=True,
        **{"save_steps": 2, **options},
    )
    trainer = (Combined if kind == "ours" else Counting)(
        with_lora(model) if lora else model, arguments, train_dataset=data
    )
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.calls == (4 if resume else 8)
    assert all(
        isinstance(p, ShardedTensor) == (kind != "plain") for p in trainer.model.parameters()
    )
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate(data[:12])["eval_loss"]]


def results(size, *args, **kwargs):
    """Accelerate keeps its state for the life of a process, so each run gets a world of its own."""
    outcomes = ranks.run_doomed(size, train, *args, **kwargs)
    assert all(status == "ok" for status, _ in outcomes), outcomes[0][1]
    return outcomes[0][1]


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_follows_ddp_and_resumes_on_other_ranks(lora, tmp_path):
    expected = results(2, tmp_path / "plain", "plain", lora=lora)
    assert results(2, tmp_path, "ours", lora=lora) == pytest.approx(expected, rel=1e-4)
    middle = tmp_path / "checkpoint-2"
    assert json.loads((middle / "trainer_state.json").read_text())["global_step"] == 2
    assert results(3, tmp_path / "more", "ours", str(middle), lora=lora) == pytest.approx(
        expected, rel=1e-4
    )
    if not lora:
        assert results(2, tmp_path, "stock", save_strategy="no") == pytest.approx(
            expected, rel=1e-4
        )


def fine_tune_with_trl(folder):
    import datasets
    import tokenizers
    import trl

    class Combined(shardtensor.hf.Trainer, trl.SFTTrainer):
        pass

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    rows = [torch.randint(3, 100, (4 + i % 5,)).tolist() for i in range(16)]
    results = []
    for trainer_class, model in zip((Combined, trl.SFTTrainer), twins(), strict=True):
        arguments = trl.SFTConfig(
            folder / trainer_class.__name__,
            use_cpu=True,
            bf16=False,
            max_steps=3,
            learning_rate=0.01,
            per_device_train_batch_size=2,
            report_to=[],
        )
        torch.manual_seed(1)
        trainer = trainer_class(
            model,
            arguments,
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=2, target_modules=["q_proj"]),
        )
        trainer.train()
        results.append(trainer.model)
    assert_cut(results[0])
    assert_same_state(*results, assert_close, atol=1e-4, rtol=1e-3)


@pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="needs trl")
def test_the_trainer_combines_with_that_of_trl(tmp_path):
    assert ranks.run_doomed(2, fine_tune_with_trl, tmp_path) == [("ok", None)] * 2
