"""Running each contender in fresh processes, in turns, and reporting medians."""

import importlib.util
import multiprocessing
import os
import socket
import statistics
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from rich import box
from rich.console import Console
from rich.table import Table

MIB = 1 << 20
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None

# Vocabulary, hidden size, intermediate size, layers, heads.
LLAMAS = {
    "tiny": (512, 64, 128, 2, 8),
    "30M": (8000, 512, 1408, 7, 8),
    "40M": (8000, 512, 1408, 10, 8),
    "40M, thin": (8000, 176, 480, 100, 8),
    "300M": (8000, 1024, 2816, 22, 16),
    "400M": (32000, 1024, 2816, 26, 16),
    "8B": (128256, 4096, 14336, 32, 32),
    "70B": (32000, 8192, 28672, 80, 64),
}

Figures = dict[str, float]


def llama_config(size: str) -> Any:
    from transformers import LlamaConfig

    vocabulary, hidden, intermediate, layers, heads = LLAMAS[size]
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8 if size.endswith("B") else heads,
        use_cache=False,
    )


def figures_of(cost: Any) -> Figures:
    return {"wall": cost.seconds, "cpu": cost.cpu_seconds, "peak": cost.peak_bytes / MIB}


def run(job: Callable[..., Figures], ranks: int, *args: Any, group: bool = True) -> Figures:
    """Run `job` on new ranks with one thread each, and return the worst rank's figures."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with multiprocessing.get_context("spawn").Pool(ranks) as pool:
        tasks = [(job, rank, ranks, port if group else None, args) for rank in range(ranks)]
        results = pool.starmap_async(_serve, tasks, chunksize=1).get(timeout=1800)
    return {key: max(result[key] for result in results) for key in results[0]}


def in_turns(contenders: dict[Any, Callable[[], Figures]], repeats: int) -> dict[Any, Figures]:
    """The median of each figure. Taking turns spreads a busy machine's noise over all."""
    seen: dict[Any, list[Figures]] = {name: [] for name in contenders}
    for turn in range(repeats):
        for name, contender in contenders.items():
            seen[name].append(contender())
            rounded = {key: round(value, 3) for key, value in seen[name][-1].items()}
            print(f"turn {turn + 1} of {repeats}: {name} {rounded}", file=sys.stderr)
    return {
        name: {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        for name, runs in seen.items()
    }


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(*headings, box=box.MARKDOWN)
    for row in rows:
        table.add_row(
            *(
                f"{cell:.{2 if cell < 100 else 0}f}" if isinstance(cell, float) else str(cell)
                for cell in row
            )
        )
    Console(width=200, markup=False).print(table)


def _serve(
    job: Callable[..., Figures], rank: int, ranks: int, port: int | None, args: tuple
) -> Figures:
    os.dup2(2, 1)  # some peers log to stdout
    torch.set_num_threads(1)
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", TQDM_DISABLE="1")
    if port is not None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        dist.init_process_group("gloo")
    figures = job(*args)
    if port is not None:
        dist.barrier()
    return figures
