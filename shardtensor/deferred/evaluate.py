"""Computing any part of a tensor from its contents, the log of its writes, a block at a time.

See [Note: deferred contents] in `__init__.py`. [Note: windows and cuts] in `layout.py` defines
windows and boxes.
"""

import bisect
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout, rng
from shardtensor.deferred import elementwise, writes
from shardtensor.deferred.plan import Graph, Node, Plan, Span, Step, run_in, span_of
from shardtensor.deferred.settings import Settings
from shardtensor.deferred.writes import TARGET, Contents, Part, View
from shardtensor.errors import CheckpointError
from shardtensor.layout import Window

# Elements of an operand computed at a time, per thread: enough to pay for a jump of the generator.
BLOCK = 1 << 20
# Elements in one operator call, per thread. Large short-lived results would fragment the heap.
STEP = 1 << 16
# A box is copied out of this many bytes of full rows: jumping the generator for each row is slower.
ROWS_BYTES = 16 << 20


def whole(contents: Contents) -> Tensor:
    with internals.outside_user_modes():
        return fill_range(contents, _empty(contents, contents.numel), 0)


def fill_range(contents: Contents, buffer: Tensor, start: int) -> Tensor:
    """Fill a flat buffer, of the dtype and device of `contents`, from element `start` on."""
    with internals.outside_user_modes():
        if contents.depth:
            _in_blocks(Graph.of(contents), buffer, start)
        else:
            _evaluate(Node(None, contents.writes), buffer, start, _NOTHING)
    return buffer


def fill_window(contents: Contents, window: Window, out: Tensor) -> None:
    """Fill a tensor of any dtype, device and strides with the values of a window of its shape."""
    with internals.outside_user_modes():
        if not window.nested or window.dtype != contents.dtype or window.conj or window.neg:
            start, stop = span_of(contents, window)
            values = fill_range(contents, _empty(contents, stop - start), start)
            out.copy_(layout.view_in(window, values, start))
        elif window.dense and _is_like(out, window, contents.device):
            fill_range(contents, out.as_strided((window.numel,), (1,)), window.offset)
        else:
            _fill_from_rows(contents, window, out)


def apply(write: writes.Write, buffer: Tensor, start: int) -> None:
    """Apply a write to the flat `buffer`, which holds the storage from element `start` on."""
    if writes.views_in(write):
        _in_blocks(Graph.of_write(write, buffer.dtype), buffer, start)
    else:
        _apply(write, buffer, start, _NOTHING)


def stamp_of(file: Path | int) -> tuple[int, ...]:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


class _Held:
    """The computed ranges that a block depends on. See [Note: each range once] in `plan.py`."""

    def __init__(self, block: int) -> None:
        self._ranges: dict[Contents, list[tuple[int, Tensor]]] = {}
        self._block = block
        self._spare: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}

    def __contains__(self, contents: Contents) -> bool:
        return contents in self._ranges

    def add(self, contents: Contents, span: Span) -> Tensor:
        """Allocate memory for a range. The ranges of one contents must be added in order."""
        numel, spare = span[1] - span[0], self._spare.get((contents.dtype, contents.device))
        values = spare.pop() if spare and numel == self._block else _empty(contents, numel)
        self._ranges.setdefault(contents, []).append((span[0], values))
        return values

    def get(self, contents: Contents, start: int, stop: int) -> Tensor:
        ranges = self._ranges[contents]
        first, values = ranges[bisect.bisect_right(ranges, start, key=lambda r: r[0]) - 1]
        return values.narrow(0, start - first, stop - start)

    def hand_over(self, earlier: Contents, later: Contents) -> None:
        self._ranges[later] = self._ranges.pop(earlier)

    def drop(self, contents: Contents) -> None:
        for _, values in self._ranges.pop(contents):
            if values.numel() == self._block:
                self._spare.setdefault((contents.dtype, contents.device), []).append(values)


_NOTHING = _Held(0)


@rng.caching_whole_draws()
def _in_blocks(graph: Graph, buffer: Tensor, start: int) -> None:
    size, at, end = BLOCK * torch.get_num_threads(), start, start + buffer.numel()
    held = _Held(size)

    def plan_for(length: int) -> Plan:
        return graph.plan((at, min(at + length, end)), gap=STEP, large_bytes=ROWS_BYTES)

    everything = plan_for(end - start)
    while at < end:
        plan = everything if end - start <= size or not everything.steps else plan_for(size)
        # Each block of a transposed copy reads nearly all of its source, so use larger blocks.
        if plan.span[1] < end and plan.longest > 2 * size:
            plan = plan_for(-(-plan.longest // size) * size)
        for step in plan.steps:
            _take_step(step, held)
        _evaluate(graph.root, buffer.narrow(0, at - start, plan.span[1] - at), at, held)
        for source in plan.done:
            held.drop(source)
        at = plan.span[1]


def _take_step(step: Step, held: _Held) -> None:
    contents, node, spans, done = step
    if node.base is not None and step.may_overwrite_base:
        held.hand_over(node.base, contents)
        for start, stop in spans:
            _evaluate(Node(None, node.writes), held.get(contents, start, stop), start, held)
        done = [source for source in done if source is not node.base]
    else:
        for span in spans:
            _evaluate(node, held.add(contents, span), span[0], held)
    for source in done:
        held.drop(source)


def _evaluate(node: Node, buffer: Tensor, start: int, held: _Held) -> None:
    if node.base is not None:
        buffer.copy_(held.get(node.base, start, start + buffer.numel()))
    for write in node.writes:
        _apply(write, buffer, start, held)


def _apply(write: writes.Write, buffer: Tensor, start: int, held: _Held) -> None:
    match write:
        case (
            writes.Elementwise(settings=Settings() as then)
            | writes.Copy(settings=Settings() as then)
        ) if then != Settings.now():
            with then.restored(with_dtype=_reads_integers(write)):
                _apply(write._replace(settings=None), buffer, start, held)
        case writes.Fill(window, value):
            for _, piece in _pieces(window, buffer, start):
                layout.view_in(piece, buffer, start).fill_(value)
        case writes.Copy(window, source):
            for box, piece in _pieces(window, buffer, start):
                target = layout.view_in(piece, buffer, start)
                if isinstance(source, View):
                    _copy(source.contents, source.window.select(box), target, held)
                else:
                    target.copy_(source[box])
        case writes.Draw():
            _draw(write, buffer, start)
        case writes.Elementwise():
            _compute(write, buffer, start, held)
        case writes.Scatter(addresses, values, accumulate):
            here = (addresses >= start) & (addresses < start + buffer.numel())
            buffer.index_put_((addresses[here] - start,), values[here], accumulate)
        case writes.FileRead():
            _read(write, buffer, start)


def _reads_integers(write: writes.Elementwise | writes.Copy) -> bool:
    """Whether an operand is an integer or a boolean. Only then can the default dtype matter."""
    if isinstance(write, writes.Copy):
        return False
    given = [write if a is TARGET else a for a in (*write.args, *write.kwargs.values())]
    dtypes = [a.dtype for a in given if isinstance(a, Tensor)]
    dtypes += [a.window.dtype for a in given if isinstance(a, View | Part | writes.Elementwise)]
    return not all(dtype.is_floating_point for dtype in dtypes)


def _copy(contents: Contents, window: Window, out: Tensor, held: _Held) -> None:
    if contents not in held:
        fill_window(contents, window, out)
        return
    start, stop = span_of(contents, window)
    values = held.get(contents, start, stop)
    # Memory that is read as another dtype must be aligned for that.
    out.copy_(
        layout.view_in(window, values if window.dtype == values.dtype else values.clone(), start)
    )


@rng.caching_whole_draws()
def _fill_from_rows(contents: Contents, window: Window, out: Tensor) -> None:
    size = min(max(ROWS_BYTES // contents.dtype.itemsize, 1), window.end - window.offset)
    memory, first = _empty(contents, size), 0
    while first < window.numel:
        start = layout.pieces_of_run(window, first, first + 1)[0].window.offset
        last = layout.count_below(window, start + size)
        pieces = layout.pieces_of_run(window, first, last)
        rows = fill_range(contents, memory[: pieces[-1].window.end - start], start)
        for box, piece in pieces:
            out[box] = layout.view_in(piece, rows, start)
        first = last


@rng.caching_whole_draws()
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
            layout.view_in(piece, buffer, start).copy_(layout.view_in(packed.select(box), run, at))


def _compute(write: writes.Elementwise, buffer: Tensor, start: int, held: _Held) -> None:
    window, op, args, kwargs, _ = write
    first, last = _run(window, buffer, start)
    if first >= last:
        return
    in_place = any(value is TARGET for value in (*args, *kwargs.values()))
    target = Part(window, buffer, start)

    def in_memory(value: Any) -> Any:
        if not isinstance(value, View):
            return target if value is TARGET else value
        begin = value.window.offset + first
        return Part(value.window, held.get(value.contents, begin, begin + last - first), begin)

    call = op, tuple(map(in_memory, args)), {k: in_memory(v) for k, v in kwargs.items()}
    step = STEP * torch.get_num_threads() if buffer.is_cpu and not in_place else last - first
    for low in range(first, last, step):
        high = min(low + step, last)
        results = elementwise.run(*call, window, low, high)
        if not in_place:
            buffer[low - start : high - start] = elementwise.joined(results)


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
    return run_in(window, (start, start + buffer.numel()), buffer.itemsize)


def _pieces(window: Window, buffer: Tensor, start: int) -> tuple[layout.Piece, ...]:
    return layout.pieces_of_run(window, *_run(window, buffer, start))


def _is_like(out: Tensor, window: Window, device: torch.device) -> bool:
    own = Window.of(out)
    same_order = own.dense and own.order == window.order
    return same_order and (own.dtype, out.device, own.conj, own.neg) == (window.dtype, device, 0, 0)


def _empty(contents: Contents, numel: int) -> Tensor:
    return torch.empty(numel, dtype=contents.dtype, device=contents.device)
