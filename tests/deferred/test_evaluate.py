"""Any range and any box of a log of writes has the bits of the tensor that they were made to."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from twins import assert_same_bits

from shardtensor import CheckpointError, rng
from shardtensor.deferred import evaluate, writes
from shardtensor.deferred.writes import TARGET, Contents, Part, View
from shardtensor.layout import Window
from shardtensor.rng.kernel import Kernel

aten, CPU = torch.ops.aten, torch.device("cpu")
KINDS = ["fill", "draw", "in place", "plain operand", "result", "copy", "copy of a view", "scatter"]


def any_view(data, tensor):
    spans = []
    for size in tensor.shape:
        start = data.draw(st.integers(0, size - 1))
        spans.append(
            slice(start, data.draw(st.integers(start + 1, size)), data.draw(st.integers(1, 2)))
        )
    return tensor[tuple(spans)] if data.draw(st.booleans()) else tensor


def drawn(view, op=aten.normal_.default):
    kernel = Kernel(op, (), view.dtype, CPU, op is not aten.normal_.default or view.is_contiguous())
    write = writes.Draw(Window.of(view), rng.Draw(kernel, view.numel(), torch.get_rng_state()))
    op(view)
    return write


def random_pair(shape):
    dense = torch.empty(shape)
    return dense, Contents(dense.numel(), dense.dtype, CPU).after(drawn(dense))


def write_to(data, dense, contents):
    """Make a write to `dense`, and return its description."""
    view, kind = any_view(data, dense), data.draw(st.sampled_from(KINDS))
    window, everything = Window.of(view), Window.of(dense)
    if kind == "fill":
        return writes.Fill(window, view.fill_(0.3).flatten()[0].item())
    if kind == "draw":
        return drawn(
            view, data.draw(st.sampled_from([aten.normal_.default, aten.uniform_.default]))
        )
    if kind == "in place":
        view.sigmoid_()
        return writes.Elementwise(window, aten.sigmoid_.default, (TARGET,), {})
    if kind == "plain operand":
        other = torch.rand(view.shape[data.draw(st.integers(0, view.dim() - 1)) :])
        view.atan2_(other)
        return writes.Elementwise(window, aten.atan2_.default, (TARGET, Part.of(other)), {})
    if kind == "copy":
        return writes.Copy(window, view.copy_(torch.rand(view.shape)).clone())
    if kind == "scatter":
        addresses, values = torch.randperm(dense.numel())[:3], torch.rand(min(3, dense.numel()))
        dense.view(-1).index_put_((addresses,), values, True)
        return writes.Scatter(addresses, values, True)
    if kind == "result":
        other, its_contents = random_pair(dense.shape)
        dense.copy_(torch.atan2(dense, other))
        operands = View(contents, everything), View(its_contents, everything)
        return writes.Elementwise(everything, aten.atan2.default, operands, {})
    other, its_contents = random_pair(view.shape[::-1])
    source = other.permute(*reversed(range(other.dim())))
    view.copy_(source)
    return writes.Copy(window, View(its_contents, Window.of(source)))


@settings(max_examples=300)
@given(st.lists(st.integers(1, 17), min_size=1, max_size=3), st.integers(0, 5), st.data())
def test_ranges_and_boxes(shape, count, data):
    torch.manual_seed(count)
    dense, contents = random_pair(shape)
    for _ in range(count):
        contents = contents.after(write_to(data, dense, contents))
    start = data.draw(st.integers(0, dense.numel()))
    stop = data.draw(st.integers(start, dense.numel()))
    box = any_view(data, dense).permute(data.draw(st.permutations(range(len(shape)))))
    out = torch.empty(box.shape, dtype=data.draw(st.sampled_from([torch.float32, torch.bfloat16])))
    with mock.patch.multiple(evaluate, BLOCK=301, STEP=150, ROWS_BYTES=4 * 211):
        run = evaluate.fill_range(contents, torch.empty(stop - start), start)
        evaluate.fill_window(contents, Window.of(box), out)
    assert_same_bits(run, dense.view(-1)[start:stop])
    assert_same_bits(out, box.to(out.dtype))


def test_a_box_of_a_tensor_that_no_host_could_hold_takes_bounded_memory():
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.nbytes = max(self.nbytes, result.untyped_storage().nbytes())
            return result

    everything = Window.row_major((1 << 24, 1 << 16), torch.float32)
    blank = Contents(everything.numel, torch.float32, CPU)
    ones = View(blank.after(writes.Fill(everything, 1)), everything)
    contents = blank.after(writes.Elementwise(everything, aten.exp.default, (ones,), {}))
    out = torch.empty(300, 2)
    with Largest() as largest:
        evaluate.fill_window(contents, everything.select((slice(9000, 9300), slice(5, 7))), out)
    assert out.unique().tolist() == [pytest.approx(math.e)]
    assert largest.nbytes <= evaluate.ROWS_BYTES


def test_a_file_is_read_in_part_and_not_after_it_has_been_replaced(tmp_path):
    file = tmp_path / "values"
    file.write_bytes(b"abc" + torch.arange(9.0).numpy().tobytes())
    read = writes.FileRead(file, 3, evaluate.stamp_of(file))
    contents = Contents(9, torch.float32, CPU).after(read)
    assert evaluate.fill_range(contents, torch.empty(2), 4).tolist() == [4, 5]
    (tmp_path / "other").write_bytes(bytes(39))
    (tmp_path / "other").replace(file)
    with pytest.raises(CheckpointError, match="has changed"):
        evaluate.whole(contents)
