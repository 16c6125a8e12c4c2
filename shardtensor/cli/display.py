"""Printing progress and reports. Rich's markup is off, since names and paths are the user's."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shardtensor.comm.trace import format_bytes

Report = dict[str, Any]

_MOST_LISTED = 20
_BAR = 40
_SMALLER_UNITS = (
    "Try --precision bfloat16, smaller units in wrap(), or tensor or expert parallelism."
)
_REMEDIES = {
    "gathered_units": _SMALLER_UNITS,
    "reduction_buffers": _SMALLER_UNITS,
    "activations": "Try --recompute, or a smaller --batch or --tokens.",
    "logits": "Try a smaller --batch or --tokens, or a loss that works in chunks.",
    "buffers": "Buffers are whole on every rank.",
}


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows the current stage on stderr, with a spinner on a terminal."""
    console = _console(stderr=True)
    if not console.is_terminal:
        # Skip the first stages, so that a failure to read MODEL is the only line.
        yield lambda text: None if text.startswith(("Starting", "Reading")) else console.print(text)
        return
    with console.status("") as status:
        yield lambda text: status.update(Text(text))


def check_report(report: Report) -> None:
    console = _console()
    if "error" in report:
        console.print(report["error"])
        console.print(
            f"MISMATCH: {report['model']} builds in one process, but not sharded.", style="bold red"
        )
        return
    _heading(console, report)
    table = _table("", "parameters", "peak memory", "build time")
    rows = [
        ("one process", report["one_process"]),
        *((f"rank {r['rank']}", r) for r in report["per_rank"]),
    ]
    for name, cost in rows:
        peak = "unknown" if cost["peak_bytes"] is None else format_bytes(cost["peak_bytes"])
        table.add_row(name, format_bytes(cost["parameter_bytes"]), peak, f"{cost['seconds']:.2f} s")
    console.print(table, "")
    for kind in ("parameters", "buffers"):
        identical, different = report[kind]["identical"], report[kind]["different"]
        console.print(f"{kind.capitalize()}: {identical} identical, {len(different)} different")
        _list(console, [f"{entry['name']}: {entry['reason']}" for entry in different])
    console.print(
        f"Generator: {'the same' if report['generator_matches'] else 'a different'} state"
    )
    _gathers(console, report)
    if report["match"]:
        console.print(
            "MATCH: the sharded model has the single-process weights, bit for bit.",
            style="bold green",
        )
    else:
        console.print(
            "MISMATCH: the sharded model differs from the single-process one.", style="bold red"
        )


def plan_report(report: Report) -> None:
    console = _console()
    _heading(console, report)
    if report["step"] is None:
        _memory_at_rest(console, report)
    else:
        _memory_at_peak(console, report)
    if quantisation := report["quantization"]:
        _quantisation(console, quantisation)
    _gathers(console, report)
    if fit := report.get("fit"):
        limit = format_bytes(fit["limit_bytes"])
        if fit["ranks"]:
            ranks = f"{fit['ranks']} rank{'s' * (fit['ranks'] > 1)}"
            console.print(f"FITS in {limit} on {ranks}, and on no fewer.", style="bold green")
            return
        sizes = list(report["step"]["bytes_at_peak"].items())[3:]
        kind, size = max(sizes, key=lambda pair: pair[1])
        console.print(
            f"DOES NOT FIT in {limit} on any number of ranks: "
            f"{format_bytes(sum(size for _, size in sizes))} is not sharded, of which "
            f"{kind.replace('_', ' ')} take {format_bytes(size)}. {_REMEDIES[kind]}",
            style="bold red",
        )


def _quantisation(console: Console, facts: Report) -> None:
    if facts["bits"] is None:
        console.print(
            f"Its config asks for {facts['method']}, whose weights cannot be sharded. This is the "
            "plan for the dequantised model."
        )
    elif size := facts["not_quantised_bytes"]:
        console.print(
            f"Only linear layers are quantised. {format_bytes(size)} of the model's weights are "
            f"not, and are counted in full. The largest is {facts['largest_not_quantised']}."
        )


def _memory_at_peak(console: Console, report: Report) -> None:
    step = report["step"]
    sample = " x ".join(map(str, step["input_shape"] or [f"{step['tokens']} tokens"]))
    facts = [
        f"{step['batch']} x {sample} on each rank",
        f"{report['dtype']} shards",
        *[f"{step['precision']} compute"] * bool(step["precision"]),
        *[f"{step['bits']}-bit weights"] * bool(step["bits"]),
        *[f"LoRA of rank {step['lora']}"] * bool(step["lora"]),
        *["offload"] * step["offload"],
        *[f"{format_bytes(step['keep_gathered'])} kept gathered"] * bool(step["keep_gathered"]),
        *["recomputation"] * step["recompute"],
        *["accumulation"] * step["accumulate"],
        f"{step['optimizer']} AdamW",
    ]
    console.print(f"A step with {', '.join(facts)}\n")
    place = "a rank's device" if step["offload"] else "a rank"
    table = _table(f"on {place}, at the peak", "memory")
    table.add_column()
    for kind, size in step["bytes_at_peak"].items():
        bar = ("#" if console.options.ascii_only else "█") * round(_BAR * size / step["peak_bytes"])
        table.add_row(kind.replace("_", " "), format_bytes(size), Text(bar, "cyan"))
    table.add_row("peak", format_bytes(step["peak_bytes"]), style="bold")
    if step["offload"]:
        table.add_row("and on its host", format_bytes(step["host_bytes"]), style="bold")
    console.print(table, "")
    console.print(f"Not counted: {'; '.join(step['left_out'])}.")


def _memory_at_rest(console: Console, report: Report) -> None:
    table = _table(f"on each rank, in {report['dtype']}", "memory")
    names = {
        "adam_state": "Adam state",
        "largest_gather": f"largest gather ({report['largest_unit']})",
    }
    for key, size in report["bytes_per_rank"].items():
        table.add_row(Text(names.get(key, key)), format_bytes(size))
    console.print(table, "")
    console.print(
        "Not counted: activations, a prefetched unit and whole gradients, so a step needs more. "
        f"No step was measured: {report['step_error']}"
    )


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _heading(console: Console, report: Report) -> None:
    ranks = f"{report['ranks']} rank{'s' * (report['ranks'] > 1)}"
    console.print(
        f"{report['model']}: {report['class']}, {report['elements']:,} parameters, {ranks}\n"
    )


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False)
    for heading in others:
        table.add_column(heading, justify="right")
    return table


def _gathers(console: Console, report: Report) -> None:
    gathers = report["gathers"]
    console.print(f"Gathers during construction: {sum(g['count'] for g in gathers) or 'none'}")
    for g in gathers:
        times = f", {g['count']} times" * (g["count"] > 1)
        console.print(
            f"  {g['op']} needs {g['name']} ({format_bytes(g['nbytes'])}{times})\n"
            f"    at {g['line']}"
        )


def _list(console: Console, lines: list[str]) -> None:
    for line in lines[:_MOST_LISTED]:
        console.print(f"  {line}")
    if len(lines) > _MOST_LISTED:
        console.print(f"  and {len(lines) - _MOST_LISTED} more, which --json lists")
