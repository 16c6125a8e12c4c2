"""The one evaluator of [Note: deferred contents]: any flat range, or any box, a block at a time."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.deferred import elementwise, writes
from shardtensor.deferred.writes import TARGET, Contents, Part, View
from shardtensor.errors import CheckpointError
from shardtensor.layout import Window

# For each thread, operands are computed this many elements at a time: enough to pay for a jump.
BLOCK = 1 << 20
# An operator allocates its own result, and large ones that come and go fragment the heap.
STEP = 1 << 16
# A box is cut out of whole rows, since a jump of the generator for each row is far slower.
ROWS_BYTES = 16 << 20


def whole(contents: Contents) -> Tensor:
    with internals.outside_user_modes():
        return fill_range(contents, _empty(contents, contents.numel), 0)


def fill_range(contents: Contents, buffer: Tensor, start: int) -> Tensor:
    """Fill a flat buffer, of the dtype and device of `contents`, from element `start` on."""
    with internals.outside_user_modes():
        for write in contents.writes:
            apply(write, buffer, start)
    return buffer


def fill_window(contents: Contents, window: Window, out: Tensor) -> None:
    """Fill a tensor of any dtype, device and strides with the values of a window of its shape."""
    with internals.outside_user_modes():
        if not window.nested or window.dtype != contents.dtype or window.conj or window.neg:
            span = layout.cover(window, contents.dtype)
            start = span.offset // 16 * 16  # so that a window of any dtype lies evenly
            values = fill_range(contents, _empty(contents, span.end - start), start)
            out.copy_(layout.lay(window, values, start))
        elif window.dense and _is_like(out, window, contents.device):
            fill_range(contents, out.as_strided((window.numel,), (1,)), window.offset)
        else:
            _fill_from_rows(contents, window, out)


def apply(write: writes.Write, buffer: Tensor, start: int, block: "_Block | None" = None) -> None:
    """Make a write to the flat `buffer`, which holds the storage from element `start` on."""
    match write:
        case writes.Fill(window, value):
            for _, piece in _pieces(window, buffer, start):
                layout.lay(piece, buffer, start).fill_(value)
        case writes.Copy(window, source):
            for box, piece in _pieces(window, buffer, start):
                target = layout.lay(piece, buffer, start)
                if isinstance(source, View):
                    fill_window(source.contents, source.window.select(box), target)
                else:
                    target.copy_(source[box])
        case writes.Draw():
            _draw(write, buffer, start)
        case writes.Elementwise():
            _compute(write, buffer, start, block)
        case writes.Scatter(addresses, values, accumulate):
            here = (addresses >= start) & (addresses < start + buffer.numel())
            buffer.index_put_((addresses[here] - start,), values[here], accumulate)
        case writes.FileRead():
            _read(write, buffer, start)


def stamp_of(file: Path | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def _fill_from_rows(contents: Contents, window: Window, out: Tensor) -> None:
    size = min(max(ROWS_BYTES // contents.dtype.itemsize, 1), window.end - window.offset)
    memory, first = _empty(contents, size), 0
    while first < window.numel:
        start = layout.pieces_of_run(window, first, first + 1)[0].window.offset
        last = layout.count_below(window, start + size)
        pieces = layout.pieces_of_run(window, first, last)
        rows = fill_range(contents, memory[: pieces[-1].window.end - start], start)
        for box, piece in pieces:
            out[box] = layout.lay(piece, rows, start)
        first = last


def _draw(write: writes.Draw, buffer: Tensor, start: int) -> None:
    window, values = write
    first, last = _run(window, buffer, start)
    if window.dense and first < last:
        values.fill(buffer.narrow(0, window.offset + first - start, last - first), first)
    for at in () if window.dense else range(first, last, BLOCK):
        run = buffer.new_empty(min(BLOCK, last - at))
        values.fill(run, at)
        packed = layout.compact(window, window.dtype)
        for box, piece in layout.pieces_of_run(window, at, at + len(run)):
            layout.lay(piece, buffer, start).copy_(layout.lay(packed.select(box), run, at))


class _Block:
    """Ranges of the contents that one write depends on. One that is used twice is computed once."""

    def __init__(self) -> None:
        self._known: dict[tuple[Contents, int, int], Tensor] = {}
        self._spare: dict[tuple[torch.dtype, int], list[Tensor]] = {}

    def values(self, contents: Contents, start: int, numel: int) -> Tensor:
        if (contents, start, numel) not in self._known:
            spare = self._spare.get((contents.dtype, numel))
            values = spare.pop() if spare else _empty(contents, numel)
            for write in contents.writes:
                apply(write, values, start, self)
            self._known[contents, start, numel] = values
        return self._known[contents, start, numel]

    def move_on(self) -> None:
        for values in self._known.values():
            self._spare.setdefault((values.dtype, values.numel()), []).append(values)
        self._known.clear()


def _compute(write: writes.Elementwise, buffer: Tensor, start: int, outer: _Block | None) -> None:
    window, op, args, kwargs = write
    first, last = _run(window, buffer, start)
    in_place = any(value is TARGET for value in (*args, *kwargs.values()))
    target, block, threads = Part(window, buffer, start), outer or _Block(), torch.get_num_threads()
    size = BLOCK * threads if outer is None and writes.views_in(write) else max(last - first, 1)
    for at in range(first, last, size):
        stop = min(at + size, last)

        def in_memory(value: Any, at: int = at, stop: int = stop) -> Any:
            if not isinstance(value, View):
                return target if value is TARGET else value
            begin = value.window.offset + at
            return Part(value.window, block.values(value.contents, begin, stop - at), begin)

        call = op, tuple(map(in_memory, args)), {k: in_memory(v) for k, v in kwargs.items()}
        step = STEP * threads if buffer.is_cpu and not in_place else stop - at
        for low in range(at, stop, step):
            high = min(low + step, stop)
            results = elementwise.run(*call, window, low, high)
            if not in_place:
                buffer[low - start : high - start] = elementwise.joined(results)
        if outer is None:
            block.move_on()


def _read(write: writes.FileRead, buffer: Tensor, start: int) -> None:
    host = buffer if buffer.is_cpu else torch.empty_like(buffer, device="cpu")
    if host.numel():
        try:
            with open(write.file, "rb") as stream:
                stream.seek(write.offset + start * buffer.itemsize)
                stream.readinto(host.view(torch.uint8).numpy().data)
                is_same = stamp_of(stream.fileno()) == write.stamp
        except FileNotFoundError:
            is_same = False
        if not is_same:
            raise CheckpointError(
                f"{write.file} has changed or gone since the model was opened, and before all of "
                "its values were read. Load it again, and materialize it before replacing files."
            )
    if host is not buffer:
        buffer.copy_(host)


def _run(window: Window, buffer: Tensor, start: int) -> tuple[int, int]:
    """The elements of a window that lie in a buffer, counted in memory order."""
    size, new_size = buffer.itemsize, window.dtype.itemsize
    return (
        layout.count_below(window, start * size // new_size),
        layout.count_below(window, (start + buffer.numel()) * size // new_size),
    )


def _pieces(window: Window, buffer: Tensor, start: int) -> tuple[layout.Piece, ...]:
    return layout.pieces_of_run(window, *_run(window, buffer, start))


def _is_like(out: Tensor, window: Window, device: torch.device) -> bool:
    own = Window.of(out)
    same_order = own.dense and own.order == window.order
    return same_order and (own.dtype, out.device, own.conj, own.neg) == (window.dtype, device, 0, 0)


def _empty(contents: Contents, numel: int) -> Tensor:
    return torch.empty(numel, dtype=contents.dtype, device=contents.device)
