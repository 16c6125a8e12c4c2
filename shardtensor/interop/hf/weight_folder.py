"""A model's weights as safetensors files with an index, written a tensor at a time."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtensor.interop.hf import tensor_files
from shardtensor.progress import progress

State = dict[str, Tensor]
# Calls a function on rank 0 only, and raises any error later. See replacing.py.
Attempt = Callable[..., Any]


def blank(shape: torch.Size, own: torch.dtype, wanted: torch.dtype | None) -> Tensor:
    """A meta tensor with the shape and dtype to be written. Only floats are cast to `wanted`."""
    is_cast = wanted and own.is_floating_point and own != torch.float4_e2m1fn_x2  # packed in pairs
    return torch.empty(shape, dtype=wanted if is_cast else own, device="meta")


def pattern(variant: str | None = None) -> str:
    """Matches the names of the files that `write` may make."""
    tag = re.escape(f".{variant}" if variant else "")
    return rf"model({tag}(-\d+-of-\d+)?\.safetensors|\.safetensors\.index{tag}\.json)"


def write(
    folder: Path,
    attempt: Attempt,
    blanks: State,
    fetch: Callable[[str], Tensor],
    *,
    most_bytes: float = float("inf"),
    variant: str | None = None,
    convert: Callable[[State], State] = dict,
    groups: list[list[str]] | None = None,
    header: dict[str, str] | None = None,
    **metadata: int,
) -> None:
    """Write the tensors that `blanks` describe. All ranks call this, and only rank 0 writes.

    `fetch` is called with each key on every rank, and returns the whole tensor on rank 0. `convert`
    turns each of the `groups` of keys into the names and tensors to store. By default each key is a
    group of its own.
    """
    parts = [{key: blanks[key] for key in keys} for keys in groups or [[key] for key in blanks]]
    files, tag = _split(parts, most_bytes), f".{variant}" if variant else ""
    weight_map, size = {}, 0
    with progress("Writing weights", sum(tensor.nbytes for tensor in blanks.values())) as advance:

        def counted(key: str) -> Tensor:
            advance(blanks[key].nbytes)
            return fetch(key)

        for at, part in enumerate(files, 1):
            name = f"model{tag}{f'-{at:05}-of-{len(files):05}' * (len(files) > 1)}.safetensors"
            written = _stream(folder / name, attempt, part, counted, convert, header or {})
            weight_map.update(dict.fromkeys(written, name))
            size += sum(tensor.nbytes for tensor in written.values())
    if len(files) > 1:
        index = {"metadata": {**metadata, "total_size": size}, "weight_map": weight_map}
        text = json.dumps(index, indent=2, sort_keys=True) + "\n"
        attempt((folder / f"model.safetensors.index{tag}.json").write_text, text)


def _split(parts: list[State], limit: float) -> list[list[State]]:
    files: list[list[State]] = [[]]
    size = 0
    for part in parts:
        nbytes = sum(tensor.nbytes for tensor in part.values())
        if files[-1] and size + nbytes > limit:
            files.append([])
            size = 0
        files[-1].append(part)
        size += nbytes
    return files


def _stream(
    file: Path,
    attempt: Attempt,
    parts: list[State],
    fetch: Callable[[str], Tensor],
    convert: Callable[[State], State],
    header: dict[str, str],
) -> State:
    """Write one file, and return meta tensors that describe what is in it."""

    # Wide dtypes first, so that every tensor is aligned in the file.
    def converted(part: State) -> State:
        return dict(sorted(convert(part).items(), key=lambda item: -item[1].itemsize))

    parts = sorted(parts, key=lambda part: -min(tensor.itemsize for tensor in part.values()))
    written = {name: tensor for part in parts for name, tensor in converted(part).items()}

    def append(blanks: State, wholes: State) -> None:
        for tensor in converted(
            {key: wholes[key].to(b.dtype) for key, b in blanks.items()}
        ).values():
            tensor_files.write_tensor(stream, tensor)

    def close() -> None:
        with stream:
            stream.flush()
            os.fsync(stream.fileno())

    stream = attempt(open, file, "wb")
    try:
        attempt(tensor_files.write_header, stream, written, header)
        for part in parts:
            attempt(append, part, {key: fetch(key) for key in part})
        attempt(close)
    finally:
        if stream is not None:
            with contextlib.suppress(OSError):
                stream.close()
    return written
