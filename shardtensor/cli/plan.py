"""`shardtensor plan`: the memory for a world of any size, worked out in one process."""

import argparse
import dataclasses
import functools
import json
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import shardtensor
from shardtensor import internals
from shardtensor.cli import display, step
from shardtensor.cli.adapting import Quantisation, adapt, not_quantised
from shardtensor.cli.compare import gathers_in
from shardtensor.cli.display import Report
from shardtensor.cli.models import Builder, ModelError, explaining, find_builder, output_to_stderr
from shardtensor.errors import UsageError
from shardtensor.training import units
from shardtensor.training.summary import bytes_on_rank

# `--fit` gives up at this many ranks if the memory that is not sharded exceeds the limit by itself.
_MANY_RANKS = 1024
# It gives up at this many in any case.
_MOST_RANKS = 1 << 16
_USUAL_LORA_RANK = 16


def run(options: argparse.Namespace) -> int:
    names = (field.name for field in dataclasses.fields(step.Step))
    given = {name: value for name in names if (value := getattr(options, name))}
    if options.bits and not options.lora:
        raise UsageError("Quantised weights are frozen, so --bits needs an adapter: add --lora 16.")
    with display.progress() as show, output_to_stderr():
        show(f"Reading {options.model}")
        build = find_builder(options.model, options.trust_remote_code)

        @functools.cache
        def plan(ranks: int) -> Report:
            show(f"Building it lazily for {ranks} rank{'s' * (ranks > 1)}, and running a step")
            return _plan(options, build, ranks, step.Step(**given), bool(given or options.fit))

        report = plan(options.ranks) if options.ranks else _fit(plan, options.fit)
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        display.plan_report(report)
    return int(options.fit is not None and report["fit"]["ranks"] is None)


def _plan(
    options: argparse.Namespace, build: Builder, ranks: int, wanted: step.Step, is_required: bool
) -> Report:
    internals.start_fake_process_group(ranks)
    try:
        with shardtensor.on_gather("allow"):
            with (
                explaining(f"could not build {options.model}"),
                shardtensor.trace() as record,
                shardtensor.init(dtype=getattr(torch, options.dtype), lazy=True),
            ):
                model = build()
                elements = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
                wanted, how = _quantisation(model, wanted)
                if wanted.lora:
                    adapt(model, wanted.lora, how)
            report = {
                "model": options.model,
                "ranks": ranks,
                "dtype": options.dtype,
                "elements": elements,
                **_at_rest(model),
                "quantization": how and _describe_quantisation(model, how),
                "gathers": gathers_in(record.events),
            }
            try:
                with explaining(f"could not run a step of {options.model}"):
                    return {**report, "step": _step(model, wanted.for_model(model))}
            except ModelError as error:
                if is_required:
                    raise
                return {**report, "step": None, "step_error": str(error)}
    finally:
        dist.destroy_process_group()


def _quantisation(model: nn.Module, wanted: step.Step) -> tuple[step.Step, Quantisation | None]:
    """How the model is quantised. `--bits` overrides its config. A quantised model gets LoRA."""
    how = Quantisation.of(model)
    if wanted.bits and (how is None or how.bits != wanted.bits):
        how = Quantisation("bitsandbytes", wanted.bits)
    if how is not None and how.bits:
        wanted = dataclasses.replace(wanted, bits=how.bits, lora=wanted.lora or _USUAL_LORA_RANK)
    return wanted, how


def _describe_quantisation(model: nn.Module, how: Quantisation) -> Report:
    sizes = not_quantised(model) if how.bits else {}
    return {
        "method": how.method,
        "bits": how.bits,
        "not_quantised_bytes": sum(sizes.values()),
        "largest_not_quantised": max(sizes, key=sizes.__getitem__, default=None),
    }


def _at_rest(model: nn.Module) -> Report:
    parameters = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
    gathers = {}
    for _, name, slots in units.assign(model, units.choose(model, None)):
        in_unit = {id(p): p for p in (slot.tensor for slot in slots) if p is not None}
        gathers[name] = sum(parameter.nbytes for parameter in in_unit.values())
    largest = max(gathers, key=gathers.__getitem__)
    # No rank has larger shards than rank 0.
    trained = sum(bytes_on_rank(p, 0) for p in parameters if p.requires_grad)
    memory = {
        "parameters": sum(bytes_on_rank(p, 0) for p in parameters),
        "gradients": trained,
        "adam_state": 2 * trained,
        "buffers": sum(b.nbytes for b in model.buffers() if not torch.nn.parameter.is_lazy(b)),
        "largest_gather": gathers[largest],
    }
    return {
        "class": type(model).__name__,
        "bytes_per_rank": {**memory, "total": sum(memory.values())},
        "largest_unit": largest,
    }


def _step(model: nn.Module, settings: step.Step) -> Report:
    at_peak, host_bytes = step.measure(model, settings)
    return {
        **dataclasses.asdict(settings),
        "peak_bytes": sum(at_peak.values()),
        "bytes_at_peak": at_peak,
        "host_bytes": host_bytes,
        "left_out": step.LEFT_OUT,
    }


def _fit(plan: Callable[[int], Report], limit: int) -> Report:
    """The plan for the fewest ranks that fit, or for many if none do.

    Each plan shows how many ranks would be enough if only its sharded memory shrank with them. That
    is the next guess, clamped between the most ranks known not to fit and the fewest known to fit.
    """
    too_few, enough, ranks = 0, math.inf, 8
    while True:
        measured: Any = plan(ranks)["step"]
        too_few, enough = (too_few, ranks) if measured["peak_bytes"] <= limit else (ranks, enough)
        sharded = sum(measured["bytes_at_peak"][kind] for kind in step.KINDS[:3])
        room = limit - (measured["peak_bytes"] - sharded)
        guess = math.ceil(sharded * ranks / room) if room > 0 else max(_MANY_RANKS, ranks)
        is_hopeless = enough == math.inf and ranks >= (_MOST_RANKS if room > 0 else _MANY_RANKS)
        if is_hopeless and plan(1)["step"]["peak_bytes"] <= limit:  # one rank gathers nothing
            too_few, enough = 0, 1
        if enough == too_few + 1:
            return {**plan(int(enough)), "fit": {"limit_bytes": limit, "ranks": enough}}
        if is_hopeless:
            return {**plan(ranks), "fit": {"limit_bytes": limit, "ranks": None}}
        ranks = int(min(max(guess, too_few + 1), enough - 1, _MOST_RANKS))
