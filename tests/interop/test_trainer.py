"""`hf.Trainer`, alone and with TRL's trainers, against the same trainer under DDP."""

import concurrent.futures
import os
from unittest import mock

import peft
import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from causal_models import (
    QUIET,
    Causal,
    arguments_on,
    causal_twins,
    losses_of,
    tensor_parallel,
    tiny_causal,
    token_rows,
    with_lora,
)
from torch.distributed.tensor import DTensor
from twins import (
    assert_close,
    assert_cut,
    assert_same_state,
    letter_tokenizer,
    peak_memory,
    tiny_config,
)

import shardtensor
from shardtensor import ShardedTensor, UnsupportedError

# 49 MiB in float32, in blocks of 4.
LARGE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 12, "head_dim": 128}
LARGE_BYTES = 49 << 20


def train(folder, kind, resume=None, lora=False, **options):
    class Counting(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.calls = getattr(self, "calls", 0) + 1
            return super().compute_loss(*args, **kwargs)

    class Combined(shardtensor.hf.Trainer, Counting):
        pass

    model, dense = causal_twins()
    data = token_rows(48, 8)
    model = dense if kind == "plain" else model
    model = with_lora(model) if lora else model
    if kind in ("fsdp2", "tensor parallel"):
        model = shardtensor.to_fsdp2(model) if kind == "fsdp2" else tensor_parallel(dense)
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=0.01,
        per_device_train_batch_size=3 if kind == "tensor parallel" else 6 // dist.get_world_size(),
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        **{**QUIET, "save_steps": 2, **options},
    )
    trainer = (Counting if kind in ("plain", "stock") else Combined)(
        model, arguments, train_dataset=data
    )
    trainer.train(resume_from_checkpoint=resume)
    assert trainer.calls == (4 if resume else 8)
    expected = {"plain": torch.nn.Parameter, "fsdp2": DTensor, "tensor parallel": DTensor}
    assert all(isinstance(p, expected.get(kind, ShardedTensor)) for p in model.parameters())
    assert (trainer.predict(data[:11]).label_ids == [row["labels"] for row in data[:11]]).all()
    return [*losses_of(trainer), trainer.evaluate(data[:12])["eval_loss"]]


def results(size, *args, **kwargs):
    return pytest.approx(ranks.run_afresh(size, train, *args, **kwargs)[0], rel=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_follows_ddp_and_resumes_on_other_ranks_and_layouts(lora, tmp_path):
    expected = results(2, tmp_path / "plain", "plain", lora=lora).expected
    assert results(2, tmp_path, "ours", lora=lora) == expected
    middle = str(tmp_path / "checkpoint-2")
    assert results(3, tmp_path / "more", "ours", middle, lora=lora) == expected
    assert results(2, tmp_path / "fsdp2", "fsdp2", middle, lora=lora) == expected
    if lora:
        return
    assert results(4, tmp_path / "tp", "tensor parallel") == expected
    assert results(2, tmp_path / "back", "ours", str(tmp_path / "tp" / "checkpoint-2")) == expected
    assert (
        results(2, tmp_path / "new", "ours", str(tmp_path / "plain" / "checkpoint-2")) == expected
    )
    assert results(2, tmp_path, "stock", save_strategy="no") == expected
    with pytest.raises(ranks.RankFailure, match=r"resume with shardtensor\.hf\.Trainer"):
        results(2, tmp_path, "plain", middle)


def refuse_layouts(folder):
    arguments = transformers.TrainingArguments(folder, **QUIET)
    model = shardtensor.to_fsdp2(causal_twins()[0])
    model.gain = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(UnsupportedError, match="gain is a plain parameter"):
        shardtensor.hf.Trainer(model, arguments)
    del model.model.layers[dist.get_rank()].mlp
    with pytest.raises(UnsupportedError, match="pipeline stages"):
        shardtensor.hf.Trainer(model, arguments)


def test_a_layout_that_the_trainer_would_train_wrongly_is_refused(tmp_path):
    ranks.run_afresh(2, refuse_layouts, tmp_path)


def train_in_bfloat16(folder):
    data = [{"input_ids": row[:4], "labels": row[:1] / 7} for row in torch.randint(3, 100, (8, 4))]
    arguments = transformers.TrainingArguments(
        folder, bf16=True, max_steps=2, optim="sgd", save_strategy="no", **QUIET
    )
    for sizes in ({}, LARGE):  # the first imports what is needed
        config = tiny_config("llama", num_labels=1, pad_token_id=0, **sizes)
        with shardtensor.init():
            model = transformers.AutoModelForSequenceClassification.from_config(config)
        model.requires_grad_(False).model.embed_tokens.requires_grad_()
        seen = set()
        model.register_forward_pre_hook(
            lambda m, _, named, seen=seen: seen.add((m.score.weight.dtype, named["labels"].dtype)),
            with_kwargs=True,
        )
        with peak_memory() as cost:
            shardtensor.hf.Trainer(model, arguments, train_dataset=data).train()
    assert seen == {(torch.float32, torch.float32)}
    assert model.score.weight.dtype == torch.float32
    # A copy of the whole in bfloat16 would be half.
    assert cost.peak_bytes < 0.4 * LARGE_BYTES, cost


def test_bf16_keeps_only_a_few_units(tmp_path):
    ranks.run_afresh(2, train_in_bfloat16, tmp_path)


class Timed(torch.nn.Module):
    """Its input and its buffer need float32, and one weight meets the buffer outside autocast."""

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
        self.rates = torch.nn.Parameter(torch.rand(4))
        self.register_buffer("own", torch.rand(4) + dist.get_rank())

    def forward(self, time, labels):
        x = torch.lerp(self.own, self.rates, 0.5) * time[:, None]
        for block in self.blocks:
            x = block(x.sin())
        return {"loss": (x.float() - labels).square().mean()}


def train_timed(folder):
    data = [{"time": t, "labels": t.cos().expand(4)} for t in torch.linspace(600.3, 998.4, 16)]
    options = {"bf16": True, "ddp_broadcast_buffers": False, "save_strategy": "no", **QUIET}
    models = []
    for kind in (shardtensor.hf.Trainer, transformers.Trainer):
        torch.manual_seed(0)
        models.append(Timed())
        arguments = transformers.TrainingArguments(folder, learning_rate=0.05, **options)
        kind(models[-1], arguments, train_dataset=data).train()
    assert_same_state(*models, assert_close)


def test_bf16_and_own_buffers_give_the_stock_trainers_weights(tmp_path):
    ranks.run_afresh(2, train_timed, tmp_path)


def save_in_its_own_way(folder):
    class OwnFile(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            os.makedirs(output_dir, exist_ok=True)
            torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

    class OwnStep(transformers.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            super().save_model(output_dir, _internal_call)
            self.accelerator.wait_for_everyone()
            if self.args.should_save:
                torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

    for other in (OwnFile, OwnStep):
        model, dense = causal_twins()
        combined = type("Combined", (shardtensor.hf.Trainer, other), {})
        trainer = combined(model, transformers.TrainingArguments(folder, **QUIET))
        trainer.save_model(target := f"{folder}/{other.__name__}")
        torch.testing.assert_close(torch.load(f"{target}/own.pt"), dense.state_dict())
        assert_cut(model)
    assert_same_state(Causal.from_pretrained(target), dense)


def test_another_subclasss_own_saving_sees_whole_weights(tmp_path):
    ranks.run_afresh(2, save_in_its_own_way, tmp_path)


def publish_for_trl(folder, **sizes):
    if dist.get_rank() == 0:
        config = tiny_config("llama", vocab_size=95, num_labels=1, eos_token_id=94, **sizes)
        kinds = {"policy": Causal, "reward": transformers.AutoModelForSequenceClassification}
        for name, kind in kinds.items():
            kind.from_config(config).save_pretrained(folder / name)
            letter_tokenizer().save_pretrained(folder / name)
    dist.barrier()


def trl_trainer(kind, folder, is_sharded, **more):
    """Every model is given by name."""
    import datasets
    import trl

    words = ["shard" * (1 + i % 3) + chr(65 + i) for i in range(16)]
    columns, options, arguments = {
        "SFT": ({"text": words}, {}, {}),
        "DPO": ({"prompt": words, "chosen": words[::-1], "rejected": ["no"] * 16}, {}, {}),
        "GRPO": (
            {"prompt": words},
            {"beta": 0.1, "num_generations": 2, "max_completion_length": 5},
            {"reward_funcs": str(folder / "reward")},
        ),
    }[kind]
    own = getattr(trl, f"{kind}Trainer")
    own = type("Combined", (shardtensor.hf.Trainer, own), {}) if is_sharded else own
    settings = getattr(trl, f"{kind}Config")(
        str(folder / f"run{is_sharded}"),
        bf16=False,
        max_steps=3,
        learning_rate=0.01,
        optim="sgd",
        per_device_train_batch_size=2,
        **QUIET,
        **options,
    )
    data = datasets.Dataset.from_dict(columns)
    torch.manual_seed(1)
    return own(str(folder / "policy"), args=settings, train_dataset=data, **arguments, **more)


def fine_tune_with_trl(folder, kind):
    publish_for_trl(folder)
    more = {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj"])} if kind == "SFT" else {}
    trainers = []
    for is_sharded in (True, False):
        trainers.append(trl_trainer(kind, folder, is_sharded, **more))
        trainers[-1].train()
        trainers[-1].save_model()
    ours, plain = trainers
    for model in (ours.model, getattr(ours, "ref_model", None), *getattr(ours, "reward_funcs", ())):
        assert_cut(model or ours.model)
    assert losses_of(ours) == pytest.approx(losses_of(plain), rel=1e-4, abs=1e-6)
    loader = peft.AutoPeftModelForCausalLM if more else Causal
    saved = loader.from_pretrained(folder / "runTrue")
    assert_same_state(saved, plain.model, assert_close, atol=1e-6, rtol=1e-4)
    if not more:
        assert not torch.equal(saved.lm_head.weight, plain.ref_model.lm_head.weight)


@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_the_trainers_of_trl_follow_their_ddp_runs(kind, tmp_path):
    ranks.run_afresh(2, fine_tune_with_trl, tmp_path, kind)


def load_three_models_for_trl(folder):
    publish_for_trl(folder / "tiny")
    publish_for_trl(folder, dtype="bfloat16", **LARGE)
    trl_trainer("GRPO", folder / "tiny", True)  # imports what is needed
    with peak_memory() as cost:
        trainer = trl_trainer("GRPO", folder, True)
    for model in (trainer.model, trainer.ref_model, *trainer.reward_funcs):
        assert_cut(model)
    # Three shares, and the pages of one file in bfloat16 while it is mapped.
    assert trainer.ref_model.dtype == torch.float32
    assert cost.peak_bytes < (3 / dist.get_world_size() + 0.75) * LARGE_BYTES, cost


def test_the_models_that_trl_loads_by_name_are_never_whole(tmp_path):
    ranks.run_afresh(4, load_three_models_for_trl, tmp_path)


def move_a_plain_model(folder, device, makes_model):
    def build():
        return tiny_causal("llama", num_hidden_layers=8)

    given = {"model_init": build} if makes_model else {"model": build()}
    trainer = shardtensor.hf.Trainer(args=arguments_on(device, folder), **given)
    assert trainer.model.device.type == device
    assert torch.accelerator.max_memory_allocated() < 0.75 * sum(
        max(parameter.nbytes, 1024 * (device == "cuda")) for parameter in build().parameters()
    )


@pytest.mark.parametrize("makes_model", [False, True])
def test_only_a_share_of_a_plain_model_goes_to_the_device(makes_model, tmp_path):
    device = ranks.accelerator
    ranks.run_afresh(2, move_a_plain_model, tmp_path, device, makes_model, on=device)


def push(folder, is_sharded, resume=None):
    """Returns the tensors of each upload of the model, and the losses."""
    uploads = []

    def upload_folder(folder_path, **_):
        saved = safetensors.torch.load_file(f"{folder_path}/model.safetensors")
        uploads.append({name: tensor.tolist() for name, tensor in saved.items()})
        return concurrent.futures.ThreadPoolExecutor().submit(int)

    hub = mock.Mock(upload_folder=upload_folder)
    hub.create_repo.return_value.repo_id = "local/model"
    model = tiny_causal("mixtral")  # whose files have a tensor for each expert
    data = token_rows(8, 4)
    options = {"max_steps": 2, "save_steps": 1, "learning_rate": 1, "optim": "sgd", **QUIET}
    arguments = transformers.TrainingArguments(
        folder, push_to_hub=True, hub_always_push=True, per_device_train_batch_size=2, **options
    )
    with mock.patch.object(transformers.trainer, "hf_api", lambda: hub):
        kind = shardtensor.hf.Trainer if is_sharded else transformers.Trainer
        (trainer := kind(model, arguments, train_dataset=data)).train(resume_from_checkpoint=resume)
    return uploads, losses_of(trainer)


def test_it_uploads_what_the_stock_trainer_does_and_resumes_from_that(tmp_path):
    want = ranks.run_afresh(2, push, tmp_path / "plain", False)[0]
    assert len(want[0]) == 2 and any(".experts.4.w1." in name for name in want[0][0])
    torch.testing.assert_close(
        ranks.run_afresh(2, push, tmp_path, True)[0], want, atol=1e-5, rtol=0
    )
    resumed = ranks.run_afresh(2, push, tmp_path / "again", True, str(tmp_path / "checkpoint-1"))[0]
    torch.testing.assert_close(resumed, (want[0][1:], want[1]), atol=1e-5, rtol=0)
