"""Weights of bitsandbytes and torchao, beside the stock loader's under DDP."""

import copy
import io
from unittest import mock

import peft
import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from causal_models import QUIET, Causal, losses_of
from loops import step_and_clear
from ranks import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers.quantizers.quantizer_torchao import TorchAoHfQuantizer
from twins import (
    assert_close,
    assert_cut,
    assert_same_bits,
    assert_same_state,
    batch,
    held_memory,
    letter_tokenizer,
    tiny_config,
    whole,
)

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.tensor import quantised

KINDS = ["nf4", "fp4 twice", "int8", "torchao", "torchao in groups"]


def config_for(kind):
    if kind.startswith("torchao"):
        from torchao import quantization as ao

        groups = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
        return transformers.TorchAoConfig(groups if "groups" in kind else ao.Int8WeightOnlyConfig())
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind[:3],
        bnb_4bit_use_double_quant="twice" in kind,
        bnb_4bit_quant_storage=torch.bfloat16 if "twice" in kind else torch.uint8,
    )


def publish(folder, **sizes):
    if dist.get_rank() == 0:
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 96, "attention_bias": True, **sizes}
        config = tiny_config("llama", vocab_size=95, eos_token_id=94, head_dim=32, **sizes)
        Causal.from_config(config).save_pretrained(folder)
        letter_tokenizer().save_pretrained(folder)
    dist.barrier()


def packing(packs):
    """On some CPUs, evaluating a stock 4-bit layer changes its weight for good."""
    return mock.patch("bitsandbytes.nn.modules.has_avx512bf16", return_value=packs)


def stock(folder, kind=None, packs=False):
    options = {"quantization_config": config_for(kind)} if kind else {}
    with packing(packs):
        return Causal.from_pretrained(folder, device_map="cpu", **options)


def ours(folder, kind=None, packs=False):
    options = {"quantization_config": config_for(kind)} if kind else {}
    with packing(packs):
        return shardtensor.hf.from_pretrained(Causal, folder, **options)


def assert_same_parts(model, plain):
    got, want = (dict(quantised.named_tensors(m)) for m in (model, plain))
    assert list(got) == list(want) and len(got) > len(list(plain.parameters()))
    for name, part in got.items():
        assert_same_bits(part.data, want[name].data)


def assert_parts_are_cut(model):
    for name, part in quantised.named_tensors(model):
        assert isinstance(part, ShardedTensor), name
        assert part.to_local().numel() <= 0.55 * part.numel() + 1, name


def tokens(step=0):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    return torch.randint(3, 90, (2, 5), generator=generator)


def with_lora(base, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules="all-linear", **options))


def train(model, call):
    trained = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(trained, 0.5)
    for step in range(2):
        call(input_ids=tokens(step), labels=tokens(step)).loss.backward()
        step_and_clear(optimizer)
    return [whole(parameter) for parameter in trained]


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_it_loads_the_stock_bits_and_trains_an_adapter_as_ddp_does(kind, tmp_path):
    publish(tmp_path)
    model, plain, adopted = ours(tmp_path, kind), stock(tmp_path, kind), stock(tmp_path, kind)
    for each in (model, shardtensor.shard(adopted)):
        assert_same_parts(each, plain)
        assert_parts_are_cut(each)
    weights = [m.model.layers[0].mlp.up_proj.weight for m in (model, plain)]
    assert len({(type(weight).__name__, weight.shape) for weight in weights}) == 1
    assert_close(adopted(tokens()).logits, plain(tokens()).logits)  # unwrapped
    model, plain = (with_lora(peft.prepare_model_for_kbit_training(m)) for m in (model, plain))
    want = train(plain, nn.parallel.DistributedDataParallel(plain, init_sync=False))
    torch.testing.assert_close(train(model, shardtensor.wrap(model)), want)
    assert_parts_are_cut(model)
    generated = [m.eval().generate(input_ids=tokens(), max_new_tokens=3) for m in (model, plain)]
    assert_same_bits(*generated)


@pytest.mark.parametrize("kind", KINDS)
@on_ranks(2)
def test_a_quantised_model_is_saved_and_loaded_in_every_way(kind, tmp_path):
    publish(tmp_path)
    model, plain = shardtensor.wrap(ours(tmp_path, kind)), stock(tmp_path, kind)
    shardtensor.hf.save_pretrained(model, tmp_path / "ours")
    if dist.get_rank() == 0:
        plain.save_pretrained(tmp_path / "stock")
        torch.save(model.state_dict(), file := io.BytesIO())
        assert list(torch.load(io.BytesIO(file.getvalue()))) == list(plain.state_dict())
    dist.barrier()
    assert_same_parts(stock(tmp_path / "ours"), stock(tmp_path / "stock"))
    assert_same_parts(again := ours(tmp_path / "stock"), stock(tmp_path / "stock"))
    assert_parts_are_cut(again)
    with shardtensor.trace() as record:
        shardtensor.save(model, tmp_path / "checkpoint")
    assert sum(event.nbytes for event in record.events if event.kind == "gather") < 1 << 10
    with torch.no_grad():
        again(tokens()), plain(tokens()), model(tokens())  # which moves the scales of 8-bit weights
        for _, part in quantised.named_tensors(again):
            part.data.zero_()
    shardtensor.load(again, tmp_path / "checkpoint")
    assert_same_parts(again, plain)
    assert_same_parts(copy.deepcopy(model), plain)


@pytest.mark.filterwarnings("ignore:Merge lora module to .-bit linear")
@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao"])
@on_ranks(2)
def test_dora_merging_and_a_policy_see_the_true_weight(kind, tmp_path):
    publish(tmp_path)
    model, plain = (with_lora(m(tmp_path, kind), use_dora=kind == "nf4") for m in (ours, stock))
    want = train(plain, nn.parallel.DistributedDataParallel(plain, init_sync=False))
    torch.testing.assert_close(train(model, shardtensor.wrap(model)), want, atol=1e-4, rtol=1e-3)
    assert_parts_are_cut(model)
    shardtensor.hf.save_pretrained(model, tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(stock(tmp_path, kind), tmp_path / "adapter")
    assert_close(model(tokens()).logits, loaded.train()(tokens()).logits)
    shardtensor.wrap(model, precision=MixedPrecisionPolicy(torch.bfloat16))
    want = plain(tokens()).logits
    assert_close(model(tokens()).logits.float(), want, atol=0.03, rtol=0)
    merged = [m.merge_and_unload() for m in (shardtensor.unwrap(model), plain)]
    assert_close(*(m(tokens()).logits for m in merged), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "kind", ["nf4", *(pytest.param(k, marks=pytest.mark.thorough) for k in ("int8", "torchao"))]
)
@on_ranks(2)
def test_loading_and_a_step_hold_a_share_and_a_few_units(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 24}
    publish(tmp_path / "tiny"), publish(tmp_path, **sizes)
    train(tiny := with_lora(ours(tmp_path / "tiny", kind)), shardtensor.wrap(tiny))  # imports
    elements = 24 * 256 * (3 * 768 + 4 * 64)
    quantised_bytes = elements * (0.56 if kind == "nf4" else 1)
    with held_memory() as cost:
        model = ours(tmp_path, kind)
    # Beside its share, a rank needs about 5 MB. Holding the whole model would add 9 MB or more.
    assert cost.peak_bytes < 0.5 * quantised_bytes + 8e6, cost
    shardtensor.wrap(model := with_lora(model))
    model(input_ids=tokens()[:1, :2]).logits.sum().backward()
    with held_memory() as cost:
        loss = model(input_ids=tokens()[:1, :2]).logits.sum()
        loss.backward()
    assert cost.peak_bytes < 0.8 * quantised_bytes, cost


@pytest.mark.parametrize("kind", ["nf4", "fp4 twice"])
def test_evaluation_uses_the_stock_kernel_and_leaves_the_weights_alone(kind, tmp_path):
    from bitsandbytes.functional import has_avx512bf16

    if not has_avx512bf16():
        pytest.skip("bitsandbytes has no inference kernel for this CPU")
    ranks.run(2, evaluate_with_packing, kind, tmp_path)


def evaluate_with_packing(kind, folder):
    publish(folder, intermediate_size=128)
    model, plain = ours(folder, kind, packs=True), stock(folder, kind, packs=True)
    with torch.no_grad():
        want = plain(tokens()).logits
        assert not torch.equal(want, stock(folder, kind)(tokens()).logits)
        assert_same_bits(copy.deepcopy(model)(tokens()).logits, want)
        assert_same_bits(shardtensor.wrap(model)(tokens()).logits, want)
        if dist.get_rank() == 0:
            assert_same_bits(model(tokens()).logits, want)
    dist.barrier()
    assert_same_parts(model, stock(folder, kind))
    assert_parts_are_cut(model)


@on_ranks(2)
def test_the_ranks_share_the_quantising(tmp_path):
    publish(tmp_path)
    with torch.profiler.profile() as profile:
        ours(tmp_path, "nf4")
    assert [event.name for event in profile.events()].count("bitsandbytes::quantize_4bit") == 7


@on_ranks(2)
def test_a_weight_that_cannot_be_sharded_names_itself():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := nn.Sequential(nn.Linear(5, 4)), Int8WeightOnlyConfig())
    model[0].weight.requires_grad_()
    with pytest.raises(shardtensor.UnsupportedError, match=r"0\.weight is a Int8Tensor"):
        shardtensor.wrap(model)
    want = model.requires_grad_(False)(batch(0))
    assert_close(shardtensor.wrap(model)(batch(0)), want)


@pytest.mark.filterwarnings("ignore:Merge lora module to 4-bit linear")
@on_ranks(2)
def test_a_weight_that_is_quantised_after_wrapping_is_not_silently_whole(tmp_path):
    publish(tmp_path)
    model = shardtensor.wrap(with_lora(ours(tmp_path, "nf4")))
    model.merge_adapter()
    with pytest.warns(UserWarning, match="quantised weight .* is whole on every rank"):
        model(tokens())
    assert_parts_are_cut(shardtensor.wrap(model))


def fine_tune(folder, name, resume=None):
    import datasets
    import trl

    publish(folder / "base")
    is_sharded = name != "plain"
    model = (ours if is_sharded else stock)(folder / "base", "nf4")
    kind = type("Combined", (shardtensor.hf.Trainer,) * is_sharded + (trl.SFTTrainer,), {})
    settings = trl.SFTConfig(
        str(folder / name),
        **{"bf16": False, "max_steps": 4, "save_steps": 2, "learning_rate": 0.01, **QUIET},
        per_device_train_batch_size=6 // dist.get_world_size(),
    )
    data = datasets.Dataset.from_dict({"text": [f"shard{chr(65 + i)}" for i in range(24)]})
    trainer = kind(with_lora(peft.prepare_model_for_kbit_training(model)), settings, None, data)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    dist.barrier()
    loaded = peft.PeftModel.from_pretrained(stock(folder / "base", "nf4"), folder / name)
    adapter = [p.flatten() for name, p in loaded.named_parameters() if "lora" in name]
    return losses_of(trainer), torch.cat(adapter).tolist()


def test_the_whole_job_follows_ddp_and_resumes_on_other_ranks(tmp_path):
    losses, adapter = ranks.run_afresh(2, fine_tune, tmp_path, "plain")[0]
    for size, resume in [(2, None), (3, str(tmp_path / "on 2" / "checkpoint-2"))]:
        got = ranks.run_afresh(size, fine_tune, tmp_path, f"on {size}", resume)[0]
        assert got == (pytest.approx(losses, rel=1e-4), pytest.approx(adapter, abs=2e-4))


def publish_quantised(folder, method, layers):
    """A checkpoint that is published in FP8, or with experts in MXFP4."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": layers}
    if method == "fp8":
        config = tiny_config("llama", **sizes, head_dim=128)
        settings = {"weight_block_size": [128, 128]}
    else:
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        config = transformers.GptOssConfig(vocab_size=64, num_local_experts=4, **sizes, **heads)
        settings = {}
    state = {}
    for name, value in Causal.from_config(config).state_dict().items():
        if method == "fp8" and name.endswith("proj.weight"):
            state[name] = (value * 100).to(torch.float8_e4m3fn)
            state[f"{name}_scale_inv"] = torch.rand(2, 2)
        elif name.endswith(("gate_up_proj", "down_proj")):
            groups = 4, value.shape[2], value.shape[1] // 32
            state[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            state[f"{name}_scales"] = torch.randint(120, 128, groups, dtype=torch.uint8)
        else:
            state[name] = value
    if dist.get_rank() == 0:
        config.quantization_config = {"quant_method": method, **settings}
        config.save_pretrained(folder)
        safetensors.torch.save_file(state, folder / "model.safetensors", {"format": "pt"})
    dist.barrier()


@pytest.mark.parametrize("method", ["fp8", pytest.param("mxfp4", marks=pytest.mark.thorough)])
@on_ranks(2)
def test_a_checkpoint_is_dequantised_with_a_share_on_each_rank(method, tmp_path):
    kind = transformers.FineGrainedFP8Config if method == "fp8" else transformers.Mxfp4Config

    def load(loader, *arguments):
        return loader(*arguments, quantization_config=kind(dequantize=True), dtype=torch.float32)

    publish_quantised(tmp_path / "tiny", method, 1), publish_quantised(tmp_path, method, 24)
    load(shardtensor.hf.from_pretrained, Causal, tmp_path / "tiny")  # imports
    with held_memory() as cost:
        model = load(shardtensor.hf.from_pretrained, Causal, tmp_path)
    plain = load(Causal.from_pretrained, tmp_path)
    assert cost.peak_bytes < 0.7 * sum(p.nbytes for p in plain.parameters()), cost
    assert_cut(model)
    assert_same_state(model, plain)


def quantise_before_a_device_is_chosen(folder):
    ranks.prepare_device("sim")
    publish(folder)
    # As the stock method answers wherever CUDA is available.
    answer = lambda _, given: given or {"": torch.sim.current_device()}  # noqa: E731
    with (
        mock.patch.object(TorchAoHfQuantizer, "update_device_map", answer),
        pytest.warns(match="travel through host memory"),
    ):
        return ours(folder, "torchao").lm_head.weight.device.index


def test_the_quantiser_does_not_send_every_rank_to_the_first_device(tmp_path):
    assert ranks.run_afresh(2, quantise_before_a_device_is_chosen, tmp_path) == [0, 1]
