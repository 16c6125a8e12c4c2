"""Saving and loading a Llama with AdamW state: shardtensor beside torch's checkpoint on FSDP2."""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import shardtensor
from shardtensor.cli.measure import measured

OURS, TORCH = "shardtensor", "torch.distributed.checkpoint on FSDP2"
STEPS = ("save", "async_save's pause", "load")


def save(name: str, model: Any, optimizer: Any, folder: str, *, in_background: bool) -> Any:
    if name == OURS:
        start = shardtensor.async_save if in_background else shardtensor.save
        return start(model, folder, optimizer=optimizer)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    return (dcp.async_save if in_background else dcp.save)(state, checkpoint_id=folder)


def load(name: str, model: Any, optimizer: Any, folder: str) -> None:
    if name == OURS:
        shardtensor.load(model, folder, optimizer=optimizer)
        return
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state["optimizer"])


def timed(step: str, work: Callable[[], Any]) -> harness.Figures:
    os.sync()
    dist.barrier()
    with measured() as whole:
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
        if hasattr(result, "result"):
            result.result()
    return {step: seconds, f"{step} peak": whole.peak_bytes / harness.MIB}


def measure(name: str, size: str, folder: str) -> harness.Figures:
    from transformers import LlamaForCausalLM

    for config in ("tiny", size):  # the first imports and connects what is needed
        with shardtensor.init():
            model = LlamaForCausalLM(harness.llama_config(config))
        if name == TORCH:
            shardtensor.to_fsdp2(model)
        optimizer = torch.optim.AdamW(model.parameters())
        for parameter in model.parameters():
            parameter.grad = parameter.detach()
        optimizer.step()
        optimizer.zero_grad()
        job = functools.partial(save, name, model, optimizer)
        first, second = (f"{folder}/{config}-{number}" for number in range(2))
        figures = timed(STEPS[0], functools.partial(job, first, in_background=False))
        figures |= timed(STEPS[1], functools.partial(job, second, in_background=True))
        del job
        optimizer = torch.optim.AdamW(model.parameters())  # as in a job that resumes
        figures |= timed(STEPS[2], functools.partial(load, name, model, optimizer, first))
    shards = [parameter.to_local().nbytes / harness.MIB for parameter in model.parameters()]
    return {**figures, "share": 3 * sum(shards), "largest": max(shards)}


def run(name: str, options: argparse.Namespace) -> harness.Figures:
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        return harness.run(measure, options.ranks, name, options.size, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=harness.LLAMAS, default="400M")
    parser.add_argument("--folder", help="where to write (default: the temporary folder)")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    contenders = {name: functools.partial(run, name, options) for name in (OURS, TORCH)}
    ours, theirs = harness.in_turns(contenders, options.repeats).values()
    harness.print_table(
        ("Step", "Ours s", "Torch's s", "Ratio", "Our extra MiB", "Torch's extra MiB"),
        (
            (s, ours[s], theirs[s], ours[s] / theirs[s], ours[f"{s} peak"], theirs[f"{s} peak"])
            for s in STEPS
        ),
    )
    print(
        f"A rank's share is {ours['share']:.0f} MiB, its largest shard {ours['largest']:.0f} MiB."
    )


if __name__ == "__main__":
    main()
