"""What `shardtensor plan` says that a step needs, beside the peak of the real step."""

import argparse
import ctypes
import gc
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

import harness
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardtensor
from shardtensor.cli.measure import measured
from shardtensor.training import pool

SIZES = {"vocab_size": 16000, "hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 8}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
MODELS = {
    "dense": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 4}),
}
STEPS = {
    "2 x 512": ["--batch", "2", "--tokens", "512"],
    "2 x 512, recomputed": ["--batch", "2", "--tokens", "512", "--recompute"],
    "1 x 32, foreach": ["--tokens", "32", "--optimizer", "foreach"],
    "1 x 32, bfloat16, accumulated": ["--tokens", "32", "--precision", "bfloat16", "--accumulate"],
}
_M_MMAP_THRESHOLD = -3


def config_of(model: str, **overrides: Any) -> Any:
    from transformers import AutoConfig

    kind, own = MODELS[model]
    return AutoConfig.for_model(kind, **{**SIZES, **HEADS, **own, **overrides})


def train(config: Any, step: dict[str, Any], device: torch.device) -> None:
    from transformers import AutoModelForCausalLM

    with shardtensor.init(device=device):
        model = AutoModelForCausalLM.from_config(config)
    if step["recompute"]:
        model.activation_checkpointing_enable()
    policy = step["precision"] and MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    shardtensor.wrap(model, precision=policy)
    optimizer = torch.optim.AdamW(model.parameters(), **{step["optimizer"]: True})
    for _ in range(2):
        for _ in range(1 + step["accumulate"]):
            ids = torch.randint(config.vocab_size, (step["batch"], step["tokens"]), device=device)
            model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(model: str, step: dict[str, Any], device_type: str) -> harness.Figures:
    libc, device = ctypes.CDLL(None), torch.device(device_type)
    libc.mallopt(_M_MMAP_THRESHOLD, 16 << 10)  # so that a freed tensor leaves resident memory
    # On CPUs with bfloat16, oneDNN keeps a kernel for each number of tokens that an expert gets.
    os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="0", LRU_CACHE_CAPACITY="1")
    pool.SMALLEST_POOLED_BYTES = math.inf  # a plan leaves out what is kept for reuse
    train(config_of(model, num_hidden_layers=1), step, device)  # pages the kernels in
    gc.collect()
    libc.malloc_trim(0)
    with measured(device) as cost:
        train(config_of(model), step, device)
    return harness.figures_of(cost)


def plan(config: Any, *options: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        line = [sys.executable, "-m", "shardtensor", "plan", folder, "--json", *options]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()
    rows = []
    for model in MODELS:
        for name, flags in STEPS.items():
            step = plan(config_of(model), "--ranks", str(options.ranks), *flags)["step"]
            real = harness.run(measure, options.ranks, model, step, options.device)["peak"]
            planned = step["peak_bytes"] / harness.MIB
            rows.append((model, name, planned, real, planned / real))
    harness.print_table(("Model", "Step", "Planned MiB", "Measured MiB", "Ratio"), rows)
    for world in (["--ranks", "64"], ["--fit", "80GiB"]):
        start = time.perf_counter()
        job = "--tokens", "4096", "--precision", "bfloat16", "--recompute"
        report = plan(harness.llama_config("70B"), *world, *job)
        print(
            f"70B with {' '.join(world)}: {report['ranks']} ranks, "
            f"{report['step']['peak_bytes'] / 2**30:.1f} GiB, "
            f"in {time.perf_counter() - start:.0f} s"
        )


if __name__ == "__main__":
    main()
