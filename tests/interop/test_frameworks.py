"""Other libraries train as they do under DDP, and what they save loads without shardtensor."""

import os

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import mean_square, step_and_clear
from ranks import on_ranks
from safetensors.torch import load_file, save_model
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from twins import (
    assert_close,
    assert_cut,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    linears,
    mlp,
    peak_memory,
    publish_encoder,
)

import shardtensor
from shardtensor import ShardedTensor, UnsupportedError


def tied():
    model = mlp().insert(3, nn.Linear(7, 7)).insert(1, nn.BatchNorm1d(7).eval())
    model[4].weight = model[3].weight
    model[0].weight.note = "kept"
    return model


@pytest.mark.parametrize("form", ["unwrapped", "wrapped", "fsdp2"])
@on_ranks(3)
def test_one_rank_gets_plain_parameters_and_training_goes_on(form, tmp_path):
    model, dense = build_twins(tied)
    if form == "wrapped":
        policy = MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32)
        shardtensor.wrap(model[6], precision=policy)(torch.ones(7))
    elif form == "fsdp2":
        shardtensor.to_fsdp2(model)
    before = list(model.parameters())
    with shardtensor.gathered(model, only_rank=1):
        assert {type(p) is nn.Parameter for p in model.parameters()} == {dist.get_rank() == 1}
        if dist.get_rank() == 1:
            assert model[4].weight is model[3].weight
            save_model(model, tmp_path / "model.safetensors")
            if form != "fsdp2":
                assert model[0].weight.note == "kept"
                assert_close(model(batch(0)), dense(batch(0)))
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert torch.equal(tensor, dense.state_dict()[name])
    if form != "fsdp2":
        backward_twins(model, dense, mean_square)
        assert_same_gradients(model, dense)


@on_ranks(2)
def test_what_goes_wrong_on_the_one_rank_is_an_error_on_all():
    model, dense = build_twins(mlp)

    def inside(action, target=model):
        with shardtensor.gathered(target, only_rank=0):
            if dist.get_rank() == 0:
                action()

    for change in (lambda: model[2].bias.data.zero_(), lambda: model[2].half()):
        with pytest.raises(UnsupportedError, match=r"2\.\w+ was changed"):
            inside(change)
    with pytest.raises((OSError, shardtensor.ShardError), match="no such folder"):
        inside(lambda: os.listdir("no such folder"))
    with pytest.raises(shardtensor.UsageError, match="takes a module"):
        inside(print, model.parameters())
    assert_cut(model)
    assert_same_state(model, dense)


def gather_much():
    with shardtensor.init():
        model = linears(10, 1024)
    with peak_memory() as cost, shardtensor.gathered(model, only_rank=0):
        pass
    return cost.peak_bytes / model[0].weight.nbytes


def test_the_other_ranks_hold_no_more_than_one_tensor():
    first, other = ranks.run_afresh(2, gather_much)
    assert other < 1.5
    assert 9.5 < first < 12


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, dense = build_twins(mlp)
    rows = torch.randn(32, 5)
    ours = accelerator.prepare_model(shardtensor.wrap(model), evaluation_mode=True)
    for prepared in (accelerator.prepare(dense), ours):
        optimizer, loader = accelerator.prepare(
            torch.optim.AdamW(prepared.parameters(), lr=0.01), torch.utils.data.DataLoader(rows, 4)
        )
        for inputs in loader:
            with accelerator.accumulate(prepared):
                accelerator.backward(prepared(inputs).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(prepared.parameters(), 0.1)
                step_and_clear(optimizer)
    shardtensor.save(model, folder / "run", optimizer=optimizer)
    shardtensor.load(model, folder / "run", optimizer=optimizer)
    if accelerator.is_main_process:  # and the other rank does not have to come
        accelerator.save(model.state_dict(), folder / "alone", safe_serialization=True)
        torch.testing.assert_close(load_file(folder / "alone"), dict(dense.state_dict()))
    with shardtensor.gathered(model, only_rank=0):
        if accelerator.is_main_process:
            accelerator.save_model(model, folder)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(dense.state_dict()))


def test_accelerate(tmp_path):
    ranks.run_afresh(2, with_accelerate, tmp_path)


def with_diffusers(folder):
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model, dense = build_twins(
        lambda: UNet2DModel(8, block_out_channels=(8, 8), norm_num_groups=2, **blocks)
    )
    for twin in (shardtensor.wrap(model), nn.parallel.DistributedDataParallel(dense)):
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
        torch.manual_seed(dist.get_rank())
        for step in range(3):
            noise = torch.randn(2, 3, 8, 8)
            nn.functional.mse_loss(twin(noise, step).sample, noise).backward()
            step_and_clear(optimizer)
    if dist.get_rank() == 0:
        model.save_pretrained(folder / "alone")
        assert_same_state(UNet2DModel.from_pretrained(folder / "alone"), dense, assert_close)
    with shardtensor.gathered(model, only_rank=0):
        if dist.get_rank() == 0:
            model.save_pretrained(folder)
    assert_same_state(UNet2DModel.from_pretrained(folder), dense, assert_close)


def test_diffusers(tmp_path):
    ranks.run_afresh(2, with_diffusers, tmp_path)


def with_sentence_transformers(folder):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    publish_encoder(folder / "base")
    words = ["shard" * (1 + i % 3) + chr(65 + i) for i in range(16)]
    data = datasets.Dataset.from_dict({"anchor": words, "positive": [w.upper() for w in words]})

    class Combined(shardtensor.hf.Trainer, st.SentenceTransformerTrainer):
        pass

    def train(trainer_class, name, resume=None):
        with shardtensor.init(enabled=trainer_class is Combined):
            model = st.SentenceTransformer(str(folder / "base"), device="cpu")
        arguments = st.SentenceTransformerTrainingArguments(
            str(folder / name),
            use_cpu=True,
            report_to=[],
            max_steps=4,
            save_steps=2,
            optim="sgd",
            learning_rate=0.1,
            per_device_train_batch_size=2,
            ddp_find_unused_parameters=True,
        )
        trainer = trainer_class(
            model=model,
            args=arguments,
            train_dataset=data,
            eval_dataset=data,
            loss=losses.MultipleNegativesRankingLoss(model),
            evaluator=evaluation.TranslationEvaluator(words[:5], words[1:6], batch_size=2),
        )
        trainer.train(resume)
        trainer.save_model()
        return model, trainer.evaluate()["eval_loss"]

    dense, expected = train(st.SentenceTransformerTrainer, "plain")
    for name, resume in (("ours", None), ("resumed", str(folder / "ours" / "checkpoint-2"))):
        model, loss = train(Combined, name, resume)
        assert_cut(model)
        assert loss == pytest.approx(expected, rel=1e-3)
        assert_same_state(st.SentenceTransformer(str(folder / name)), dense, assert_close)


def test_sentence_transformers(tmp_path):
    ranks.run_afresh(2, with_sentence_transformers, tmp_path)


def with_lightning(folder, strategy, resume=None, precision="32-true"):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def configure_model(self):
            if not hasattr(self, "body"):
                self.body, self.gain = mlp(), nn.Parameter(torch.ones(3))
                assert isinstance(self.gain, ShardedTensor) == (self.is_sharded)
                self.body[0].register_forward_pre_hook(lambda m, _: seen.add(m.weight.dtype))

        def training_step(self, inputs):
            return (self.body(inputs) * self.gain - 1).square().mean()

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    size, seen, rows = dist.get_world_size(), set(), torch.randn(24, 5)
    Module.is_sharded = strategy == "ours"
    if precision == "bf16-true":
        rows = rows.bfloat16()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=shardtensor.lightning.ShardTensorStrategy() if strategy == "ours" else "ddp",
        precision=precision,
        max_steps=6,
        gradient_clip_val=0.3,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1)],
    )
    loader = torch.utils.data.DataLoader(
        rows, 6 // size, sampler=torch.utils.data.DistributedSampler(rows, shuffle=False)
    )
    trainer.fit(module := Module(), loader, loader, ckpt_path=resume)
    trainer.validate(module, loader, verbose=False)
    if strategy == "ours":
        assert_cut(module)
        states = trainer.optimizers[0].state.values() if trainer.optimizers else ()
        assert all(isinstance(state["momentum_buffer"], ShardedTensor) for state in states)
        assert seen == {torch.bfloat16 if precision == "bf16-true" else torch.float32}
    trainer.save_checkpoint(folder / "final.ckpt", weights_only=True)
    Module.is_sharded = False
    plain = Module.load_from_checkpoint(folder / "final.ckpt")
    return torch.cat([parameter.flatten() for parameter in plain.parameters()]).tolist()


@pytest.mark.filterwarnings("ignore:The dirpath has changed")
def test_lightning_follows_ddp_and_resumes_on_other_ranks(tmp_path):
    def weights(size, name, strategy, resume=None):
        resume = resume and tmp_path / resume / "step=2.ckpt"
        return ranks.run_afresh(size, with_lightning, tmp_path / name, strategy, resume)[0]

    expected = pytest.approx(weights(2, "ddp", "ddp"), abs=1e-5)
    assert weights(2, "ours", "ours") == expected
    assert os.path.isfile(tmp_path / "ours" / "step=2.ckpt" / ".metadata")
    assert weights(3, "resumed", "ours", "ours") == expected
    assert weights(2, "from ddp", "ours", "ddp") == expected


def lightning_by_hand(strategy):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.body, self.extra = mlp().append(nn.BatchNorm1d(3)), nn.Linear(3, 3)

        def training_step(self, inputs):
            result = self.body(inputs)
            self.manual_backward((self.extra(result) if self.global_rank else result).sin().mean())
            self.optimizers().step()
            self.optimizers().zero_grad()

        def predict_step(self, inputs):
            return self.body(inputs)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.9)

    ours = shardtensor.lightning.ShardTensorStrategy()
    if strategy == "the class":  # as `shardtensor run` has it
        lightning.pytorch.strategies.ddp.DistributedDataParallel = (
            shardtensor.DistributedDataParallel
        )
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ours if strategy == "ours" else "ddp_find_unused_parameters_true",
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
    )
    rows = torch.randn(24, 5)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(rows, 4))
    # One rank has a batch more.
    return torch.cat(trainer.predict(module, torch.utils.data.DataLoader(rows[:5], 2))).tolist()


def test_lightning_with_a_skipped_child_manual_steps_and_predict():
    want, *got = (ranks.run_afresh(2, lightning_by_hand, n) for n in ("ddp", "ours", "the class"))
    for pair in zip(got[0] + got[1], 2 * want, strict=True):
        assert_close(*map(torch.tensor, pair), atol=1e-4, rtol=0)


def in_each_precision(folder):
    for precision in ("bf16-mixed", "bf16-true"):
        results = []
        for strategy in ("ddp", "ours"):
            torch.manual_seed(0)
            os.environ["WORLD_SIZE"] = "2"  # which Lightning removes
            results.append(with_lightning(folder / precision / strategy, strategy, None, precision))
        assert results[1] == pytest.approx(results[0], abs=0.02)


def test_lightning_honours_the_precision(tmp_path):
    ranks.run_afresh(2, in_each_precision, tmp_path)
