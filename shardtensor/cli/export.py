"""`shardtensor export`: a checkpoint's model as safetensors, in one process."""

import argparse
import sys
from typing import Any

import torch
from torch import Tensor

from shardtensor.checkpoint import together
from shardtensor.checkpoint.locations import Folder, local_folder
from shardtensor.comm.trace import format_bytes
from shardtensor.errors import CheckpointError
from shardtensor.interop.hf import weight_folder
from shardtensor.interop.hf.replacing import replacing
from shardtensor.progress import progress


def run(options: argparse.Namespace) -> int:
    from shardtensor.checkpoint import parts
    from shardtensor.checkpoint.reader import Saved

    source, target = Folder(options.checkpoint), local_folder(options.folder, "export")
    dtype, action = options.dtype and getattr(torch, options.dtype), f"export {source}"
    with together.on_all_ranks(action, "Nothing has been written."):
        saved = Saved(source)
        saved.check_files()
        keys = _tensor_keys(saved)
    # A tied weight is written once. As in safetensors' `save_model`, the header maps its other
    # names to that one.
    ties = saved.notes.get("ties", {})
    ties = {name: first for name, first in ties.items() if first in keys and first not in ties}
    keys = {name: key for name, key in keys.items() if name not in ties}
    entries: dict[str, Any] = {name: saved.tensor(key) for name, key in keys.items()}
    blanks = {n: weight_folder.blank(e.size, e.properties.dtype, dtype) for n, e in entries.items()}
    total = sum(blank.nbytes for blank in blanks.values())

    def fetch(name: str) -> Tensor:
        whole = torch.empty_like(blanks[name], device="cpu")
        with together.on_all_ranks(action, f"{target} is as it was."):
            saved.read_tensors([(keys[name], parts.to_fill(name, whole))])
        advance(whole.nbytes)
        return whole

    with (
        progress("Exporting", total) as advance,
        replacing(target, weight_folder.pattern()) as (staging, attempt),
    ):
        weight_folder.write(
            staging, attempt, blanks, fetch, most_bytes=options.max_shard_size, header=ties
        )
    print(f"Wrote {len(blanks)} tensors, {format_bytes(total)}, to {target}")
    return 0


def _tensor_keys(saved: Any) -> dict[str, str]:
    """The checkpoint key of each of the model's tensors. Prints what is left out."""
    outlines = {name: saved.recorded_outline(path) for name, path in saved.model_names().items()}
    keys = {
        name: key for name, key in outlines.items() if isinstance(key, str) and saved.tensor(key)
    }
    if not keys:
        raise CheckpointError(
            "it has no tensors under the key `model`. Give a folder that shardtensor.save() has "
            "written."
        )
    differing = [name for name, key in keys.items() if key in saved.notes.get("first_meshes", {})]
    for name in (name for name in differing if name in saved.notes["differing_parameters"]):
        raise CheckpointError(
            f"its ranks had different values of {name}, and a model has one. Load it on "
            f"{saved.notes['ranks']} ranks, and save those under names of their own."
        )
    notes = {
        "The ranks had different values of these, and the first rank's are written": differing,
        "These are not dense tensors, and are left out": [n for n in outlines if n not in keys],
    }
    for note, names in notes.items():
        if names:
            print(f"shardtensor: {note}: {', '.join(names)}", file=sys.stderr)
    return keys
