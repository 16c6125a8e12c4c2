import gc
import json
import math

import pytest
import ranks
import torch
import transformers
from loops import step_and_clear
from torch.distributed.fsdp import MixedPrecisionPolicy
from twins import held_memory, tiny_config

import shardtensor
from shardtensor.cli import main
from shardtensor.comm import collectives
from shardtensor.training import pool

SIZES = {"vocab_size": 4000, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
JOBS = {
    "dense": ("llama", {}, ["--batch", "2"]),
    "tied": ("llama", {"tie_word_embeddings": True}, ["--recompute", "--optimizer", "foreach"]),
    "experts": (
        "mixtral",
        {"num_local_experts": 4},
        ["--tokens", "64", "--precision", "bfloat16", "--accumulate"],
    ),
    "experts in float32": ("mixtral", {"num_local_experts": 4}, []),
}


def plan(capsys, *arguments, status=0):
    assert main(["plan", *map(str, arguments), "--json"]) == status
    return json.loads(capsys.readouterr().out)


def train(config, step):
    """An ordinary loop, with the settings of a plan."""
    with shardtensor.init():
        model = transformers.AutoModelForCausalLM.from_config(config)
    if step["recompute"]:
        model.activation_checkpointing_enable()
    policy = step["precision"] and MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shardtensor.wrap(model, precision=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **{step["optimizer"]: True})
    for _ in range(2):
        for _ in range(1 + step["accumulate"]):
            ids = torch.randint(config.vocab_size, (step["batch"], step["tokens"]))
            model(ids, labels=ids, use_cache=False).loss.backward()
        step_and_clear(optimizer)


def measure(kind, overrides, step):
    pool.SMALLEST_POOLED_BYTES = math.inf  # a plan leaves out what is kept for reuse
    # The first run pages in the kernels, and gives the libraries their scratch memory.
    train(tiny_config(kind, **{**SIZES, **HEADS, **overrides, "num_hidden_layers": 1}), step)
    gc.collect()
    shardtensor.shard(torch.ones(1))  # a meeting, at which that model's shards are freed
    with held_memory() as cost:  # a plan leaves out the allocator's unused reserve
        train(tiny_config(kind, **SIZES, **HEADS, **overrides), step)
    return cost.peak_bytes


@pytest.mark.parametrize("name", JOBS)
def test_the_peak_is_within_a_tenth_of_a_real_steps(name, tmp_path, capsys):
    kind, overrides, options = JOBS[name]
    tiny_config(kind, **SIZES, **HEADS, **overrides).save_pretrained(tmp_path)
    step = plan(capsys, tmp_path, "--ranks", 2, "--tokens", 256, *options)["step"]
    measured = max(ranks.run_afresh(2, measure, kind, overrides, step))
    assert step["peak_bytes"] == pytest.approx(measured, rel=0.1)


def test_fit_finds_the_fewest_ranks_or_says_what_never_fits(tmp_path, capsys):
    tiny_config("llama", **{**SIZES, "num_hidden_layers": 12}).save_pretrained(tmp_path)
    job = tmp_path, "--tokens", 32
    report = plan(capsys, *job, "--fit", "64MiB")
    assert report["fit"] == {"limit_bytes": 64 << 20, "ranks": report["ranks"]}
    fewer = plan(capsys, *job, "--ranks", report["ranks"] - 1)
    assert report["step"]["peak_bytes"] <= 64 << 20 < fewer["step"]["peak_bytes"]
    assert plan(capsys, *job, "--fit", "1GB")["ranks"] == 1
    assert main(["plan", str(tmp_path), "--batch", "4", "--fit", "64MiB"]) == 1
    assert "DOES NOT FIT in 64 MiB on any number of ranks" in (said := capsys.readouterr().out)
    assert "Try --recompute" in said


MODELS = """
import torch

class Images(torch.nn.Sequential):
    def example_inputs(self, batch, tokens):
        return (torch.ones(batch, 3, 1024, 1024),)

def bare():
    return torch.nn.Conv2d(3, 64, 1)

def images():
    return Images(bare(), torch.nn.ReLU())
"""


def test_a_model_that_takes_no_tokens_says_what_it_takes(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "vision.py").write_text(MODELS)
    report = plan(capsys, "vision:bare", "--ranks", 4)
    assert report["step"] is None and "example_inputs" in report["step_error"]
    assert main(["plan", "vision:bare", "--ranks", "4", "--batch", "8"]) == 2
    step = plan(capsys, "vision:images", "--ranks", 4, "--batch", 512)["step"]
    assert step["bytes_at_peak"]["activations"] > 2 * 512 * 64 * 1024 * 1024 * 4


NORMALISED = """
import torch

class Layer(torch.nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.copy_(torch.nn.functional.normalize(self.weight))
        return super().forward(x)

def build(layer=Layer):
    return torch.nn.Sequential(torch.nn.Embedding(64, 32), *(layer(32, 32) for _ in range(3)))

def twin():
    return build(torch.nn.Linear)
"""


def test_a_model_that_writes_to_its_weights_in_forward(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "normalised.py").write_text(NORMALISED)
    reports = (plan(capsys, f"normalised:{name}", "--ranks", 4) for name in ("build", "twin"))
    got, want = (report["step"]["peak_bytes"] for report in reports)
    assert want <= got <= 1.5 * want


def fine_tune_on_the_device(config, step, device, usual):
    """The peaks of the device and of the host."""
    import peft
    from torch.distributed.fsdp import CPUOffloadPolicy

    collectives.SMALL_NUMEL, collectives.MOST_PADDING = usual
    with shardtensor.init(device="cpu" if step["offload"] else device):
        model = transformers.AutoModelForCausalLM.from_config(config)
        if step["lora"]:
            lora = peft.LoraConfig(r=step["lora"], target_modules="all-linear")
            model = peft.get_peft_model(model, lora)
    model.activation_checkpointing_enable()
    offload = CPUOffloadPolicy() if step["offload"] else None
    shardtensor.wrap(model, offload=offload, keep_gathered=step["keep_gathered"])
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    torch.accelerator.reset_peak_memory_stats()
    for _ in range(2):
        optimizer.zero_grad()
        ids = torch.randint(config.vocab_size, (step["batch"], step["tokens"]), device=device)
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
    state = [t for own in optimizer.state.values() for t in own.values() if t.dim()]
    tensors = [*model.parameters(), *(parameter.grad for parameter in trained), *state]
    on_host = sum(tensor.to_local().nbytes for tensor in tensors if tensor.is_cpu)
    return torch.accelerator.max_memory_allocated(), on_host


@pytest.mark.parametrize(
    "options",
    [
        "--offload",
        "--lora 8 --keep-gathered 10MB",
        pytest.param("--lora 8 --offload", marks=pytest.mark.thorough),
    ],
)
def test_the_plan_for_device_and_host_is_within_a_tenth(options, tmp_path, capsys):
    (config := tiny_config("llama", **SIZES, **HEADS)).save_pretrained(tmp_path)
    options = ["--ranks", 2, "--tokens", 128, "--recompute", *options.split()]
    step, device = plan(capsys, tmp_path, *options)["step"], ranks.accelerator
    usual = collectives.SMALL_NUMEL, collectives.MOST_PADDING  # which the tests' ranks scale down
    peaks = ranks.run_afresh(2, fine_tune_on_the_device, config, step, device, usual, on=device)[0]
    assert (step["peak_bytes"], step["host_bytes"]) == pytest.approx(peaks, rel=0.1)


def test_bits_need_an_adapter(capsys):
    assert main(["plan", "gpt2", "--ranks", "2", "--bits", "4"]) == 2
    assert "--lora" in capsys.readouterr().err


def test_a_configs_quantisation_is_read_and_what_stays_large_is_counted(tmp_path, capsys):
    def parameters(kind, settings, *options):
        sizes = SIZES | {"vocab_size": 1000, "num_hidden_layers": 2}
        config = tiny_config(kind, **sizes, **HEADS, num_local_experts=4)
        config.quantization_config = settings
        config.save_pretrained(tmp_path)
        report = plan(capsys, tmp_path, "--ranks", 1, "--tokens", 8, *options)
        return report["bytes_per_rank"]["parameters"], report["quantization"]

    four_bits = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    size, facts = parameters("llama", four_bits)
    assert (size, facts) == parameters("llama", {}, "--lora", 16, "--bits", 4)
    assert facts["not_quantised_bytes"] == 4 * (2 * 1000 + 5) * 256
    assert parameters("llama", four_bits | {"bnb_4bit_use_double_quant": True})[0] < size
    assert parameters("llama", four_bits | {"llm_int8_skip_modules": ["mlp"]})[0] > 1.5 * size
    assert parameters("mixtral", four_bits)[1]["not_quantised_bytes"] > 4 * 2 * 4 * 3 * 768 * 256
    size, facts = parameters("llama", {"quant_method": "gptq", "bits": 4})
    assert size == parameters("llama", {})[0] and facts["bits"] is None


@pytest.mark.parametrize("setting", ["num_hidden_layers", "hidden_size", "num_local_experts"])
def test_a_config_beyond_the_limits_is_refused(setting, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", setting: 10**9}))
    assert main(["plan", str(tmp_path), "--ranks", "8"]) == 2
    assert f"gives {setting} as 1,000,000,000" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "shape"), [("vit", "3x224x224"), ("whisper", "80,3000"), ("wav2vec2", "16000")]
)
def test_a_step_of_a_vision_or_speech_model(kind, shape, tmp_path, capsys):
    layers = dict.fromkeys(["num_hidden_layers", "decoder_layers"], 1)
    transformers.AutoConfig.for_model(kind, **layers, layerdrop=0.0).save_pretrained(tmp_path)
    job = tmp_path, "--ranks", 8, "--input-shape", shape
    small, large = (plan(capsys, *job, "--batch", n)["step"]["bytes_at_peak"] for n in (32, 64))
    assert large["activations"] == pytest.approx(2 * small["activations"], rel=0.2)


def test_an_input_shape_for_a_model_of_tokens_is_refused(tmp_path, capsys):
    tiny_config("llama").save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--ranks", "2", "--input-shape", "3x8x8"]) == 2
    assert "Pass --tokens" in capsys.readouterr().err
