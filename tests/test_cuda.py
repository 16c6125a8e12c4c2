"""The arithmetic of Philox slices, on any machine; and the CUDA path, where there is a GPU."""

import pytest
import ranks
import torch
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
)

import shardtensor
from shardtensor.rng.philox import Geometry

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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


def large():
    return nn.Sequential(
        nn.Embedding(5003, 1021), nn.Linear(1021, 7), nn.Linear(7, 3, dtype=torch.float64)
    )


@needs_gpu
@on_ranks(1, 2)
def test_building_on_a_gpu_gives_its_single_process_weights():
    with shardtensor.init(device="cuda"):
        model = large()
    state = torch.cuda.get_rng_state()
    torch.manual_seed(0)
    with model[0].weight.device:
        dense = large()
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert_same_state(model, dense)


def move_and_train(wrapped):
    model, dense = (twin.to("cuda") for twin in build_twins(mlp))
    assert model[0].weight.to_local().is_cuda
    model = shardtensor.wrap(model) if wrapped else model
    for _ in range(2):
        backward_twins(model, dense, lambda m, rank: m(batch(rank).cuda()).square().mean())
    assert_same_gradients(model, dense)
    for twin in (model, dense):
        torch.optim.AdamW(twin.parameters(), fused=True).step()
    assert_same_state(model, dense, assert_close)


@needs_gpu
@pytest.mark.parametrize("wrapped", [False, True])
def test_two_gloo_ranks_share_a_gpu(wrapped):
    ranks.run(2, move_and_train, wrapped)


def train_on_nccl(folder):
    rank = torch.distributed.get_rank()
    torch.distributed.destroy_process_group()
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group(
        "nccl", (folder / "store").as_uri(), rank=rank, world_size=2
    )
    move_and_train(wrapped=True)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_nccl(tmp_path):
    assert ranks.run_doomed(2, train_on_nccl, tmp_path) == [("ok", None)] * 2
