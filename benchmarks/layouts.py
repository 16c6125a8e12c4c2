"""Filling a Llama under tensor parallelism and FSDP2: a lazy source beside a seed checkpoint."""

import argparse
import functools
import tempfile
import warnings
from typing import Any

import construction
import harness
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardtensor
from shardtensor import internals
from shardtensor.cli.measure import measured

OURS = "shardtensor"


def parallel_twin(config: Any, mesh: Any) -> Any:
    with torch.device("meta"):
        model: Any = construction.plain(config)
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh["tp"], plan), mesh=mesh["dp"])
    outer = {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
    return fully_shard(parallelize_module(model, mesh["tp"], outer), mesh=mesh["dp"])


def lazy_source(config: Any, model: Any, folder: str) -> None:
    with shardtensor.init(lazy=True):
        source = construction.plain(config)
    shardtensor.materialize(source, into=model)


def seed_checkpoint(config: Any, model: Any, folder: str) -> None:
    if dist.get_rank() == 0:
        dcp.save(construction.plain(config).state_dict(), checkpoint_id=folder, no_dist=True)
    dist.barrier()
    dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id=folder)


def initialise_in_place(config: Any, model: Any, folder: str) -> None:
    model.to_empty(device="cpu").init_weights()


METHODS = {
    OURS: lazy_source,
    "seed checkpoint": seed_checkpoint,
    "to_empty, init_weights": initialise_in_place,
}


def fill(name: str, size: str, shape: tuple[int, int], folder: str) -> harness.Figures:
    """Making the meta twin is the same for all, and is not counted."""
    warnings.simplefilter("ignore")
    is_simulated = not dist.is_initialized()
    if is_simulated:
        internals.start_fake_process_group(shape[0] * shape[1])
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
    for turn in ("tiny", size):
        config = harness.llama_config(turn)
        model = parallel_twin(config, mesh)
        torch.manual_seed(0)
        with measured() as cost:
            METHODS[name](config, model, f"{folder}/{turn}")
    figures = harness.figures_of(cost)
    return figures if is_simulated else {**figures, "differs": differs(config, model)}


def differs(config: Any, model: Any) -> float:
    torch.manual_seed(0)
    dense = construction.plain(config) if dist.get_rank() == 0 else None
    wholes = ((name, p.full_tensor()) for name, p in model.named_parameters())
    return sum(bool(dense) and not torch.equal(t, dense.get_parameter(name)) for name, t in wholes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=harness.LLAMAS, default="400M")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    def run(name: str, size: str, shape: tuple[int, int]) -> harness.Figures:
        is_real = shape == (2, 2)
        with tempfile.TemporaryDirectory() as folder:
            return harness.run(fill, 4 if is_real else 1, name, size, shape, folder, group=is_real)

    jobs = [(name, options.size, (2, 2)) for name in METHODS] + [(OURS, "70B", (64, 8))]
    results = harness.in_turns({job: functools.partial(run, *job) for job in jobs}, options.repeats)
    ours = results[jobs[0]]["cpu"]
    harness.print_table(
        ("Method", "Llama", "Mesh", "Wall s", "CPU s", "CPU ÷ ours", "Peak MiB", "Same weights"),
        (
            (
                *(name, size, "{} x {}".format(*shape) + ", simulated" * ("differs" not in f)),
                *(f["wall"], f["cpu"], f["cpu"] / ours if "differs" in f else "", f["peak"]),
                {None: "", 0: "yes"}.get(f.get("differs"), "no"),
            )
            for (name, size, shape), f in results.items()
        ),
    )


if __name__ == "__main__":
    main()
