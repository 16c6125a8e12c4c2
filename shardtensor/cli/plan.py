"""`shardtensor plan`: the memory for a world of any size, worked out in one process."""

import argparse
import json

import torch
import torch.distributed as dist

import shardtensor
from shardtensor import internals
from shardtensor.cli import display
from shardtensor.cli.compare import gathers_in
from shardtensor.cli.models import explaining, find_builder, output_to_stderr
from shardtensor.construct.summary import bytes_on_rank
from shardtensor.training import units


def run(options: argparse.Namespace) -> int:
    with display.progress() as show, output_to_stderr():
        show(f"Reading {options.model}")
        build = find_builder(options.model, options.trust_remote_code)
        show(f"Building it lazily for {options.ranks} rank{'s' * (options.ranks > 1)}")
        internals.start_fake_process_group(options.ranks)
        try:
            with (
                explaining(f"could not build {options.model}"),
                shardtensor.on_gather("allow"),
                shardtensor.trace() as record,
                shardtensor.init(dtype=getattr(torch, options.dtype), lazy=True),
            ):
                model = build()
        finally:
            dist.destroy_process_group()

    parameters = [p for p in model.parameters() if not torch.nn.parameter.is_lazy(p)]
    gathers = {}
    for _, name, slots in units.assign(model, units.choose(model, None)):
        members = {id(p): p for p in (getattr(*slot) for slot in slots)}
        gathers[name] = sum(parameter.nbytes for parameter in members.values())
    largest = max(gathers, key=gathers.__getitem__)
    # No rank has larger chunks than the first.
    trained = sum(bytes_on_rank(p, 0) for p in parameters if p.requires_grad)
    memory = {
        "parameters": sum(bytes_on_rank(p, 0) for p in parameters),
        "gradients": trained,
        "adam_state": 2 * trained,
        "buffers": sum(b.nbytes for b in model.buffers() if not torch.nn.parameter.is_lazy(b)),
        "largest_gather": gathers[largest],
    }
    report = {
        "model": options.model,
        "ranks": options.ranks,
        "dtype": options.dtype,
        "class": type(model).__name__,
        "elements": sum(parameter.numel() for parameter in parameters),
        "bytes_per_rank": {**memory, "total": sum(memory.values())},
        "largest_unit": largest,
        "gathers": gathers_in(record.events),
    }
    if options.json:
        print(json.dumps(report, indent=2))
    else:
        display.plan_report(report)
    return 0
