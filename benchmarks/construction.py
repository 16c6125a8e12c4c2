"""Building an initialised Llama: shardtensor beside one process, FSDP2 and DeepSpeed."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.distributed as dist
from torch import nn

import shardtensor
from shardtensor.cli.measure import measured

PLAIN = "one plain process"


def plain(config: Any) -> nn.Module:
    from transformers import LlamaForCausalLM

    return LlamaForCausalLM(config)


def ours(config: Any) -> nn.Module:
    with shardtensor.init():
        return plain(config)


def fully_shard_layers(model: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2_meta(config: Any) -> nn.Module:
    with torch.device("meta"):
        model = plain(config)
    fully_shard_layers(model).to_empty(device="cpu").init_weights()
    return model


def fsdp2_dense(config: Any) -> nn.Module:
    return fully_shard_layers(plain(config))


def deepspeed_init(config: Any) -> nn.Module:
    from transformers import AutoModelForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    switch = HfDeepSpeedConfig(settings)  # transformers uses zero.Init while this is alive
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.switch = switch
    return model


METHODS = {
    PLAIN: plain,
    "shardtensor": ours,
    "FSDP2: meta, to_empty, init_weights": fsdp2_meta,
    "dense, then fully_shard": fsdp2_dense,
    **({"DeepSpeed zero.Init": deepspeed_init} if harness.HAS_DEEPSPEED else {}),
}


def warm_up(method: Callable[[Any], nn.Module]) -> None:
    """Imports and connections are no part of a build, for any method."""
    config = harness.llama_config("30M")
    config.update(
        {
            "vocab_size": 64,
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "head_dim": 2,
        }
    )
    method(config)


def build(name: str, size: str) -> harness.Figures:
    warm_up(METHODS[name])
    config = harness.llama_config(size)
    torch.manual_seed(0)
    dist.barrier()
    with measured() as cost:
        model = METHODS[name](config)
    del model
    return harness.figures_of(cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=harness.LLAMAS, default="400M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    contenders = {
        name: functools.partial(
            harness.run, build, 1 if name == PLAIN else options.ranks, name, options.size
        )
        for name in METHODS
    }
    results = harness.in_turns(contenders, options.repeats)
    harness.print_table(
        ("Method", "Wall s", "Wall ÷ ours", "CPU s", "Peak MiB"),
        (
            (name, f["wall"], f["wall"] / results["shardtensor"]["wall"], f["cpu"], f["peak"])
            for name, f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
