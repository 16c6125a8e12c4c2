"""The arithmetic of Philox slices, against a model of torch's kernel."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardtensor.rng.philox import Geometry


def launch(geometry, offset, count):
    """What decides each element of one launch: its Philox offset, its thread and its lane."""
    threads = 256 * min(-(-count // 256), geometry.max_blocks)
    turn, within = (
        torch.arange(count) // (threads * geometry.values_per_thread),
        torch.arange(count) % (threads * geometry.values_per_thread),
    )
    return torch.stack([offset + 4 * turn, within % threads, within // threads], 1)


def whole_draw(geometry, offset, count, is_root=True):
    """A model of torch's kernel, with its split of large tensors. Also returns the next offset."""
    fits = (count - 1) * geometry.itemsize < geometry.max_bytes
    if fits:
        values = launch(geometry, offset, count)
        return values, int(values[-1, 0]) + 4
    if is_root:
        offset = int(launch(geometry, offset, count)[-1, 0]) + 4
    first, offset = whole_draw(geometry, offset, count // 2, False)
    second, offset = whole_draw(geometry, offset, count - count // 2, False)
    return torch.cat([first, second]), offset


@given(
    st.integers(1, 4),
    st.sampled_from([2, 4]),
    st.sampled_from([2**31 - 1, 9000]),
    st.integers(1, 20_000),
    st.data(),
)
def test_the_launches_for_a_slice_give_its_elements(blocks, per_thread, max_bytes, numel, data):
    geometry = Geometry(blocks, per_thread, 4, max_bytes)
    expected, end = whole_draw(geometry, 0, numel)
    first = data.draw(st.integers(0, numel - 1))
    last = data.draw(st.integers(first + 1, numel))
    parts = [
        launch(geometry, own.offset, own.numel)[max(first - own.first, 0) : stop - own.first]
        for own, stop in geometry.launches(numel, first, last)
    ]
    assert torch.equal(torch.cat(parts), expected[first:last])
    assert geometry.total_increment(numel) == end


def test_no_launch_for_a_slice_has_a_smaller_grid_than_the_whole():
    geometry = Geometry(4, 4, 4)
    ((own, stop),) = geometry.launches(20_000, 4100, 4110)
    assert (own.first, stop) == (4096, 4110)
    assert geometry.pass_size(own.numel) == geometry.pass_size(20_000)
