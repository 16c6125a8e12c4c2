"""A rank's data file, written by torch's `save` or `async_save` with checksums.

Each rank calls them with `no_dist=True`, on its own entries. Their collectives would gather every
plan on rank 0 and send the full table of contents back to all ranks. They would also fail in a
background save once the script has called `destroy_process_group()`.
"""

import contextlib
import dataclasses
import io
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from shardtensor import internals
from shardtensor.checkpoint.locations import Folder
from shardtensor.checkpoint.parts import Parts
from shardtensor.checkpoint.values import KeyPath
from shardtensor.layout import Window
from shardtensor.progress import Advance, ignore
from shardtensor.tensor import pages

# Small enough that a block is still in the processor's cache when it is written, after hashing.
_BLOCK_BYTES = 512 << 10
_FLUSH_BYTES = 32 << 20

State = dict[str, Parts | bytes]


class Written(NamedTuple):
    file: str
    size: int
    table: dcp.Metadata
    # The checksum of each record (a stored chunk or object), by its offset in the file.
    checksums: dict[int, int]


class Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Folder, file: str, paths: dict[str, KeyPath]) -> None:
        super().__init__(str(folder))
        self._folder, self._file, self._paths = folder, file, paths
        self._has_begun = threading.Event()
        self._checksums: dict[int, int] = {}
        self._size = 0
        self._is_abandoned = False
        self._advance: Advance = ignore

    def write(self, state: State, advance: Advance) -> Written:
        self._advance = advance
        with _without_no_dist_warning():
            return self._result(lambda: dcp.save(state, **self._options()))

    def start(self, state: State, group: dist.ProcessGroup | None) -> Callable[[], Written]:
        """Copy the state to the host, start writing, and return a function that waits for it.

        Torch sends nothing over `group`, but asks for one that works on the CPU.
        """
        with _without_no_dist_warning():
            future: Any = dcp.async_save(state, process_group=group, **self._options())
            future.add_done_callback(lambda _: self._has_begun.set())
            self._has_begun.wait()
        return lambda: self._result(future.result)

    def abandon(self) -> None:
        """Stop at the next record. Python would not exit before torch's thread has ended."""
        self._is_abandoned = True

    def _options(self) -> dict[str, Any]:
        planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        return {"storage_writer": self, "planner": planner, "no_dist": True}

    def _result(self, wait: Callable[[], Any]) -> Written:
        try:
            table = wait()
        except dcp.CheckpointException as report:
            raise report.failures[0][0] from None
        table = dataclasses.replace(table, planner_data=self._paths)
        return Written(self._file, self._size, table, self._checksums)

    # What torch calls

    def stage(self, state_dict: Any) -> Any:
        copies: dict[Any, Tensor] = {}

        def copy(box: Tensor) -> Tensor:
            tie = box.device, box.data_ptr(), Window.of(box)
            if tie not in copies:
                copies[tie] = _copy_to_host(box)
            return copies[tie]

        def staged(parts: Parts) -> Parts:
            return dataclasses.replace(parts, boxes={at: copy(b) for at, b in parts.boxes.items()})

        return {k: staged(v) if isinstance(v, Parts) else v for k, v in state_dict.items()}

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        self._has_begun.set()
        return plan

    def write_data(self, plan: Any, planner: Any) -> torch.futures.Future[Any]:
        results, flushed = [], 0
        try:
            with self._folder.create(self._file) as stream:
                # Smallest first, so that the objects, which every rank reads, lie together.
                for item in sorted(plan.items, key=lambda item: item.tensor_storage_size() or 0):
                    if self._is_abandoned:
                        raise InterruptedError("the process is exiting")
                    value = planner.state_dict[item.index.fqn]
                    record = _Record(stream)
                    if isinstance(value, Parts):
                        record.save(_on_own_memory(value.boxes[item.index.offset]))
                    else:
                        record.write(value)
                    self._advance(item.tensor_storage_size() or 0)
                    place = internals.checkpoint_place(self._file, self._size, record.size)
                    results.append(WriteResult(item.index, record.size, place))
                    self._checksums[self._size] = record.hash.intdigest()
                    self._size += record.size
                    if self._size - flushed >= _FLUSH_BYTES:
                        self._folder.start_flushing(stream, flushed, self._size - flushed)
                        flushed = self._size
                self._folder.make_durable(stream)
        finally:
            planner.state_dict.clear()  # or a traceback would hold on to the host copies
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(results)
        return future

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_data = {result.index: result.storage_data for result in results[0]}


class _Record(io.RawIOBase):
    """A stream for one chunk or object, which hashes and counts the bytes that it passes on."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.hash, self.size = stream, xxhash.xxh3_64(), 0
        self._failure: BaseException | None = None

    def save(self, tensor: Tensor) -> None:
        """`torch.save`, but raising the stream's own error, which torch would hide."""
        try:
            torch.save(tensor, self)  # type: ignore[arg-type]
        except Exception:
            if self._failure is None:
                raise
        if self._failure is not None:
            raise self._failure

    def write(self, data: Any) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            self.hash.update(block)
            try:
                self._stream.write(block)
            except BaseException as error:
                self._failure = self._failure or error
                raise
        self.size += len(view)
        return len(view)


def tensor_bytes(state: State) -> int:
    """The total for the progress bar that a `Writer` advances."""
    return sum(b.nbytes for v in state.values() if isinstance(v, Parts) for b in v.boxes.values())


def _on_own_memory(box: Tensor) -> Tensor:
    """`box` on the CPU in a storage of its own, since `torch.save` writes a view's entire base."""
    is_own = box.untyped_storage().nbytes() == box.nbytes and box.is_contiguous()
    return box if box.is_cpu and is_own and type(box) is Tensor else _copy_to_host(box)


def _copy_to_host(box: Tensor) -> Tensor:
    with internals.outside_user_modes():
        return pages.populate(torch.empty(box.shape, dtype=box.dtype, device="cpu")).copy_(box)


@contextlib.contextmanager
def _without_no_dist_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
