"""Safetensors files, read by byte ranges and written a tensor at a time.

The format is eight bytes of header length, a JSON header, and the tensors' bytes. The safetensors
package maps whole files, and writes from a complete dictionary, and either would cost a rank more
than its share of memory.
"""

import json
import math
import struct
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm.sharding import single_rank
from shardtensor.deferred.evaluate import stamp_of
from shardtensor.deferred.writes import Copy, FileRead, Write
from shardtensor.errors import CheckpointError
from shardtensor.layout import Window
from shardtensor.memory import host_bytes
from shardtensor.tensor import digest
from shardtensor.tensor.base import sharded
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Role, Storage

# fmt: off
_DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8, "U16": torch.uint16,
    "I16": torch.int16, "U32": torch.uint32, "I32": torch.int32, "U64": torch.uint64,
    "I64": torch.int64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64,
    "C64": torch.complex64, "F8_E4M3FNUZ": torch.float8_e4m3fnuz, "F8_E8M0": torch.float8_e8m0fnu,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz, "F4": torch.float4_e2m1fn_x2,
}
# fmt: on
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
# The fixed part of a zip entry's header. It ends with the lengths of the name and the extra field,
# which come before the entry's bytes.
_ZIP_HEADER = struct.Struct("<26xHH")


def unread_tensors(file: Path) -> dict[str, Any]:
    """The tensors of a file, as lazy tensors that read only the byte range that a rank needs."""
    try:
        return _from_safetensors(file) if file.suffix == ".safetensors" else _from_pickle(file)
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{file} is not a readable file of weights. Fetch or save it again."
        ) from error


def write_header(file: BinaryIO, tensors: Mapping[str, Tensor], notes: Mapping[str, str]) -> None:
    """Write the header of a file in which the bytes of `tensors` will follow, in this order."""
    header: dict[str, object] = {"__metadata__": {**notes, "format": "pt"}}
    at = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _NAMES:
            raise CheckpointError(f"{name} is {tensor.dtype}, which safetensors cannot hold.")
        span = [at, at := at + tensor.nbytes]
        shape = list(tensor.shape)
        if _NAMES[tensor.dtype] == "F4":  # safetensors counts 4-bit values, and torch pairs
            shape[-1] *= 2
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)


def write_tensor(file: BinaryIO, tensor: Tensor) -> None:
    file.write(host_bytes(tensor))


def _from_safetensors(file: Path) -> dict[str, ShardedTensor]:
    size, tensors = file.stat().st_size, {}
    with open(file, "rb") as stream:
        stamp = stamp_of(stream.fileno())
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        header = json.loads(stream.read(min(length, size)))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(
                f"{name} in {file} has the dtype {entry['dtype']}, which torch has no tensors of. "
                "Use a copy of the model in another dtype."
            )
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if entry["dtype"] == "F4":
            shape[-1] //= 2
        start, stop = (_LENGTH_BYTES + length + at for at in entry["data_offsets"])
        if stop > size or stop - start != math.prod(shape) * dtype.itemsize:
            raise CheckpointError(
                f"{file} is truncated or damaged at {name}. Fetch or save it again."
            )
        window = Window.row_major(shape, dtype)
        tensors[name] = _unread(name, window, FileRead(file.absolute(), start, stamp))
    return tensors


def _from_pickle(file: Path) -> dict[str, Any]:
    with open(file, "rb") as stream:
        state = _by_ranges(stream, file) if zipfile.is_zipfile(stream) else None
        if state is not None:
            return state
        stream.seek(0)
        # Do not use mmap: the tensors would change if the file were overwritten later.
        state = torch.load(stream, "cpu", weights_only=True)
    for name, tensor in state.items():
        if _is_dense(tensor) and not tensor.is_meta:
            window = layout.compact(Window.of(tensor), tensor.dtype)
            state[name] = _unread(name, window, Copy(window, tensor.detach()))
    return state


def _by_ranges(stream: BinaryIO, file: Path) -> dict[str, Any] | None:
    """The entries of a `torch.save` file as lazy tensors, or None if any needs decoding."""
    with zipfile.ZipFile(stream) as archive:
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        order = archive.read(records["byteorder"]) if "byteorder" in records else b"little"
        pickled = archive.read(records["data.pkl"])
    # Torch checks a sparse tensor's indices, and so cannot make one without its values.
    if order.decode() != sys.byteorder or b"_rebuild_sparse" in pickled:
        return None
    state, keys = internals.unpickle_without_values(pickled)
    stamp = stamp_of(stream.fileno())
    for name, tensor in state.items():
        if not isinstance(tensor, Tensor):
            continue
        is_memory = _is_dense(tensor) and not (tensor.is_conj() or tensor.is_neg())
        if not is_memory or tensor.untyped_storage() not in keys:
            return None
        record = records[f"data/{keys[tensor.untyped_storage()]}"]
        if record.compress_type != zipfile.ZIP_STORED:
            return None
        window, size = Window.of(tensor), tensor.itemsize
        if window.end * size > record.file_size:
            raise EOFError(record.filename)
        stream.seek(record.header_offset)
        lengths = _ZIP_HEADER.unpack(stream.read(_ZIP_HEADER.size))
        start = stream.tell() + sum(lengths) + window.offset * size
        state[name] = _unread(
            name, layout.at_start(window), FileRead(file.absolute(), start, stamp)
        )
    return state


def _is_dense(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and internals.is_plain(value)
    return is_plain and value.layout == torch.strided and not value.is_quantized


def _unread(name: str, window: Window, write: Write) -> ShardedTensor:
    store = Storage.for_window(window, single_rank(), torch.device("cpu"), digest.of_text(name))
    store.label, store.lazy, store.role = name, True, Role.UNREAD
    store.restart(store.digest.identity)
    store.write(write)
    return sharded(store, window)
