"""What each rank of `shardtensor check` does: build, measure and compare."""

import argparse
import dataclasses
import random
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

import shardtensor
from shardtensor import layout
from shardtensor.cli.measure import measured
from shardtensor.cli.models import Builder, ModelError, explaining, find_builder
from shardtensor.comm.groups import local_device, start_default_group
from shardtensor.comm.trace import Event
from shardtensor.construct.gathered import whole_copy
from shardtensor.errors import UsageError
from shardtensor.tensor.rng_sync import generators_for
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.training.summary import bytes_on_rank

Report = dict[str, Any]


def check(options: argparse.Namespace, show: Callable[[str], None]) -> Report:
    try:
        device = local_device(options.device)
    except UsageError as error:
        raise ModelError(str(error)) from None
    start_default_group(device)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.set_default_dtype(getattr(torch, options.dtype))
    plain, problem = None, None
    try:
        show(f"Reading {options.model}")
        build = find_builder(options.model, options.trust_remote_code)
        with shardtensor.init(device=device):  # connect now, outside the measurement
            nn.Linear(64, 64)
        if rank == 0:
            show("Building it in one process")
            _seed(options.seed)
            with (
                explaining(f"could not build {options.model}"),
                measured(device) as plain_cost,
                device,
            ):
                plain = build()
            expected = [generator.get_state() for generator in generators_for(device)]
    except ModelError as error:
        problem = str(error)
    if problem := next(filter(None, _from_all(problem)), None):
        raise ModelError(problem)

    twin = _under_tensor_parallelism(build, options.tp, ranks) if options.tp else None
    show(f"Building it on {ranks} rank{'s' * (ranks > 1)}")
    _seed(options.seed)
    try:
        with (
            shardtensor.on_gather("allow"),
            shardtensor.trace() as record,
            measured(device) as cost,
        ):
            with shardtensor.init(device=device, lazy=twin is not None):
                model = build()
            states = [generator.get_state() for generator in generators_for(device)]
            model = model if twin is None else shardtensor.materialize(model, into=twin)
        show("Comparing")
        parameters = _compare(model.named_parameters(), plain and plain.named_parameters(), rank)
        buffers = _compare(model.named_buffers(), plain and plain.named_buffers(), rank)
    except Exception as error:
        return failure(options, ranks, f"On rank {rank}: {type(error).__name__}: {error}")
    own = (p.to_local() if isinstance(p, DTensor) else p for p in _parameters(model))
    held = sum(bytes_on_rank(parameter, rank) for parameter in own)
    costs = _from_all({"rank": rank, "parameter_bytes": held, **dataclasses.asdict(cost)})
    if plain is None:
        return {}
    same_stream = all(map(torch.equal, states, expected))
    return {
        "model": options.model,
        "ranks": ranks,
        "tp": options.tp,
        "match": same_stream and not parameters["different"] and not buffers["different"],
        "class": type(plain).__name__,
        "elements": sum(parameter.numel() for parameter in _parameters(plain)),
        "parameters": parameters,
        "buffers": buffers,
        "generator_matches": same_stream,
        "one_process": {
            "parameter_bytes": sum(parameter.nbytes for parameter in _parameters(plain)),
            **dataclasses.asdict(plain_cost),
        },
        "per_rank": costs,
        "gathers": gathers_in(record.events),
    }


def _under_tensor_parallelism(build: Builder, size: int, ranks: int) -> nn.Module:
    """The model on the meta device, under its own tensor-parallel plan and then FSDP2."""
    if ranks % size:
        raise ModelError(f"--tp {size} does not divide the {ranks} ranks.")
    with torch.device("meta"):
        model: Any = build()
    if not getattr(model, "tp_plan", None):
        raise ModelError(f"{type(model).__name__} has no tensor-parallel plan, so leave --tp out.")
    with explaining(f"transformers cannot apply the tensor-parallel plan with --tp {size}"):
        sizes = {"tp_size": size, "fsdp_size": ranks // size}
        config, _, meshes = model.prepare_distribute_model(sizes)
        return model.maybe_distribute_model(model, config, meshes)


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def failure(options: argparse.Namespace, ranks: int, reason: str) -> Report:
    return {"model": options.model, "ranks": ranks, "match": False, "error": reason}


def gathers_in(events: Iterable[Event]) -> list[Report]:
    counts = Counter((e.op, e.name, e.nbytes, e.line) for e in events if e.kind == "gather")
    return [
        dict(zip(("op", "name", "nbytes", "line"), key, strict=True), count=n)
        for key, n in counts.items()
    ]


def _parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]


def _from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _compare(sharded: Iterable[tuple[str, Tensor]], plain: Any, rank: int) -> Report:
    """Bring one tensor at a time to rank 0, which has the plain ones."""
    expected, identical, different = dict(plain or ()), 0, []
    for name, tensor in sharded:
        if isinstance(tensor, ShardedTensor):
            whole = whole_copy(tensor._store, "check", 0)
            tensor = layout.view_in(tensor._window, whole) if rank == 0 else whole
        elif isinstance(tensor, DTensor):
            tensor = tensor.full_tensor()
        if rank == 0:
            if difference := _difference(tensor, expected.pop(name, None)):
                different.append({"name": name, **difference})
            else:
                identical += 1
    different += [{"name": name, "reason": "only in the plain model"} for name in expected]
    return {"identical": identical, "different": different}


def _difference(got: Tensor, want: Tensor | None) -> Report | None:
    if want is None:
        return {"reason": "only in the sharded model"}
    if nn.parameter.is_lazy(want) or want.is_meta or not want.numel():
        return None
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return {"reason": f"{tuple(got.shape)} {got.dtype}, not {tuple(want.shape)} {want.dtype}"}
    got, want = (t.detach().to_dense().resolve_conj().contiguous().view(-1) for t in (got, want))
    if torch.equal(got.view(torch.uint8), want.view(torch.uint8)):
        return None
    differs = (got.view(torch.uint8) != want.view(torch.uint8)).view(len(got), -1).any(1)
    wide = torch.complex128 if got.is_complex() else torch.float64
    gap = (got[differs].to(wide) - want[differs].to(wide)).abs().max()
    count, largest = int(differs.sum()), float(gap) if gap.isfinite() else None
    reason = f"{count:,} of {len(got):,} values differ, by up to {float(gap):.3g}"
    return {"reason": reason, "count": count, "max_difference": largest}
