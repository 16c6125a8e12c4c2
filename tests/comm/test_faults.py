"""What goes wrong between ranks ends in a clear error, on real processes."""

import copy
import io
import logging
import multiprocessing.reduction
import os
import time

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from twins import assert_same_bits, assert_same_state, build_twins, mlp, tensor_twins, whole

import shardtensor
from shardtensor.comm import groups, rounds


def train_alone():
    model, _ = build_twins(mlp)
    if dist.get_rank() == 1:
        time.sleep(4)
        return None
    os.environ["SHARDTENSOR_TIMEOUT"] = "2"
    rounds.NOTICE_AFTER = 0.5
    notices = io.StringIO()
    logging.getLogger("shardtensor").addHandler(logging.StreamHandler(notices))
    with pytest.raises(shardtensor.RankTimeoutError) as caught:
        model(torch.ones(5))
    return notices.getvalue(), str(caught.value)


def test_a_rank_that_trains_alone_says_so_and_then_raises():
    (status, texts), _ = ranks.run_doomed(2, train_alone)
    assert status == "ok", texts
    for text in texts:
        for part in ("Rank 0 has waited", "0.weight", "test_faults.py", "gathered("):
            assert part in text
    assert rounds.NOTICE_AFTER < 30 < 600 < groups._DEFAULT_TIMEOUT


@pytest.mark.parametrize("other", [1, 2])
@on_ranks(2)
def test_training_different_parameters_names_both(other):
    model, dense = build_twins(
        lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    )
    with pytest.raises(
        shardtensor.MismatchError, match=rf"(?s)rank 0.*0\.weight.*rank 1.*{other}\.weight"
    ):
        model[other * dist.get_rank()](torch.ones(4))
    assert_same_state(model, dense)


@on_ranks(2)
def test_gradients_of_copied_layers_are_not_mixed_up():
    layer, _ = build_twins(lambda: nn.Linear(4, 4))
    layers = [copy.deepcopy(layer), copy.deepcopy(layer)]
    with pytest.raises(shardtensor.MismatchError):
        layers[dist.get_rank()](torch.ones(4)).sum().backward()


@on_ranks(2)
def test_building_different_models_names_both():
    with pytest.raises(shardtensor.MismatchError, match=r"(?s)4 x 3.*5 x 3"), shardtensor.init():
        nn.Linear(3, 4 + dist.get_rank())
    with pytest.raises(shardtensor.MismatchError, match=r"(?s)4 x 3.*5 x 3"):
        shardtensor.shard(nn.Linear(3, 4 + dist.get_rank()))


def step_with_own_rate(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + dist.get_rank(), foreach=True)
    model(torch.ones(5)).sum().backward()
    optimizer.step()


DIVERGENT = {
    "one rank": lambda m: dist.get_rank() == 0 and m[0].weight.data[-1].zero_(),
    "loaded on one": lambda m: m[0].weight.data.copy_(torch.ones(7, 5) * dist.get_rank()),
    "assigned": lambda m: setattr(m[0].weight, "data", torch.ones(7, 5) * dist.get_rank()),
    "learning rate": step_with_own_rate,
}


@pytest.mark.parametrize("name", DIVERGENT)
@on_ranks(2)
def test_different_writes_raise_in_training_and_can_be_repaired(name, tmp_path):
    model, _ = build_twins(mlp)
    DIVERGENT[name](model)
    with pytest.raises(shardtensor.DivergenceError, match=r"(?s)0\.weight.*modifier_rank=0"):
        model(torch.ones(5))
    with pytest.raises(shardtensor.DivergenceError, match=r"things to 0\.(weight|bias)"):
        shardtensor.save(model, tmp_path)
    with shardtensor.gathered(model[0].weight, modifier_rank=0):
        model[0].weight.data.fill_(dist.get_rank())
    assert not whole(model[0].weight).any()


@on_ranks(2)
def test_a_clone_on_one_rank_is_harmless():
    model, dense = build_twins(mlp)
    if dist.get_rank() == 0:
        model[0].weight.detach().clone().add_(1)
    assert_same_bits(model[0].weight.clone(), dense[0].weight)


def outlive_the_other_rank():
    model, _ = build_twins(mlp)
    model[0].weight.full_tensor()
    if dist.get_rank() == 1:
        os._exit(1)
    for _ in range(2):
        with pytest.raises(shardtensor.RankLostError):
            model[0].weight.full_tensor()


def test_a_dead_rank_makes_the_others_raise():
    assert ranks.run_doomed(3, outlive_the_other_rank) == [
        ("ok", None),
        ("died", None),
        ("ok", None),
    ]


@on_ranks(2)
def test_the_users_collectives_do_not_pair_with_ours():
    tensor, dense = tensor_twins(6, 2)
    own = torch.ones(12)
    work = dist.all_reduce(own, async_op=True) if dist.get_rank() == 0 else None
    assert_same_bits(tensor, dense)
    (work or dist.all_reduce(own, async_op=True)).wait()
    assert own.tolist() == [2] * 12


@on_ranks(2)
def test_what_needs_real_memory_is_refused():
    tensor, dense = tensor_twins(6, 2)
    calls = (
        tensor.share_memory_,
        tensor.untyped_storage,
        lambda: torch.from_dlpack(tensor),
        lambda: torch.ones(2).set_(tensor),
        lambda: multiprocessing.reduction.ForkingPickler.dumps(tensor),
    )
    for call in calls:
        with pytest.raises(shardtensor.UnsupportedError, match="full_tensor"):
            call()
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(tensor)
    with pytest.raises(ValueError, match="read-only"):
        tensor.numpy()[0] = 1
    assert_same_bits(tensor, dense)


@on_ranks(2)
def test_a_plain_parameter_can_take_sharded_data():
    model, dense = build_twins(mlp)
    for source in (model, dense):
        source.head = nn.Linear(5, 7, bias=False)
        source.head.weight.data = source[0].weight.data
        source.head.weight.data[6].zero_()
        source.head(torch.ones(5)).sum().backward()
    assert_same_state(model, dense)
    assert_same_bits(model.head.weight.grad, dense.head.weight.grad)


@on_ranks(2)
def test_a_write_to_the_plain_source_is_not_lost_in_silence():
    model, _ = build_twins(mlp)
    model[0].bias.data = source = torch.zeros(7)
    source.add_(1)
    with pytest.raises(shardtensor.UnsupportedError, match="written to since"):
        model[0].bias.full_tensor()


@on_ranks(2)
def test_the_users_collectives_write_to_a_sharded_tensor():
    tensor, dense = tensor_twins(5, 2)
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 1, async_op=True).wait()
    assert_same_bits(tensor, dense * 2)


def use_after_the_group_is_gone():
    model, dense = build_twins(mlp)
    dist.destroy_process_group()
    assert "shape=(7, 5)" in repr(model[0].weight)
    assert torch.equal(model[0].bias.to_local(), dense[0].bias.chunk(2)[int(os.environ["RANK"])])
    with pytest.raises(shardtensor.RankLostError, match="destroyed"):
        model(torch.ones(5))


def test_use_after_the_process_group_is_gone():
    assert ranks.run_doomed(2, use_after_the_group_is_gone) == [("ok", None)] * 2


@on_ranks(3)
def test_tensors_of_two_meshes_meet():
    a, dense = tensor_twins(7, 2)
    part = shardtensor.shard(dense, DeviceMesh("cpu", [0, 2]))
    reverse = shardtensor.shard(dense, DeviceMesh("cpu", [2, 1, 0]))
    assert_same_bits(a + reverse, dense * 2)
    if dist.get_rank() == 1:
        with pytest.raises(shardtensor.PlacementError):
            a + part
    else:
        assert_same_bits(a + part, dense * 2)
