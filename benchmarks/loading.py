"""Loading a pretrained model: shardtensor beside plain transformers and its FSDP2 route."""

import argparse
import functools
import tempfile
from typing import Any

import construction
import harness
import torch
import torch.distributed as dist

import shardtensor
from shardtensor.cli.measure import measured


def load(name: str, folder: str, dtype: str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    if name == "hf.from_pretrained":
        return shardtensor.hf.from_pretrained(AutoModelForCausalLM, folder, dtype=dtype)
    options = {}
    if name == "DistributedConfig(fsdp_size=)":
        options["distributed_config"] = DistributedConfig(fsdp_size=dist.get_world_size())
    with shardtensor.init(enabled=name == "from_pretrained in init()"):
        return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


def measure(name: str, folder: str, dtype: str, tiny: str) -> harness.Figures:
    load(name, tiny, dtype)
    dist.barrier()
    with measured() as cost, torch.no_grad():
        # Transformers may only map a file, so every method also reads what it holds once.
        for parameter in load(name, folder, dtype).parameters():
            getattr(parameter, "to_local", parameter.detach)().sum()
    return harness.figures_of(cost)


def main() -> None:
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model id")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    folder = snapshot_download(options.model, allow_patterns=["config.json", "model*.safetensors*"])
    names = (
        "plain from_pretrained",
        "hf.from_pretrained",
        "from_pretrained in init()",
        "DistributedConfig(fsdp_size=)",
    )
    with tempfile.TemporaryDirectory() as tiny:
        construction.warm_up(lambda config: construction.plain(config).save_pretrained(tiny))
        contenders = {
            (dtype, name): functools.partial(
                harness.run, measure, options.ranks, name, folder, dtype, tiny
            )
            for dtype in ("bfloat16", "float32")
            for name in names
        }
        results = harness.in_turns(contenders, options.repeats)
    harness.print_table(
        ("Loaded as", "Method", "Wall s", "Peak MiB"),
        ((*key, f["wall"], f["peak"]) for key, f in results.items()),
    )


if __name__ == "__main__":
    main()
