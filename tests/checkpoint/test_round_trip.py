"""What `save()` accepts comes back equal, in any layout."""

import collections
import dataclasses

import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import assert_same_bits, assert_same_state, whole
from version_1 import Counting

import shardtensor
from shardtensor import CheckpointError, ShardedTensor, internals


@dataclasses.dataclass
class Made:
    """Stands for a tensor that each rank makes itself."""

    kind: str
    shape: tuple

    def make(self):
        tensor = torch.arange(1.0, 1 + np.prod(self.shape)).view(self.shape)
        return {
            "plain": lambda: tensor,
            "integer": tensor.long,
            "half": tensor.bfloat16,
            "sparse": tensor.to_sparse,
            "sharded": lambda: shardtensor.shard(tensor),
            "array": tensor.numpy,
        }[self.kind]()


KINDS = ["plain", "integer", "half", "sparse", "sharded", "array"]
KEYS = st.sampled_from([0, 1, "0", "a", "a.b", "b", "", (1, 2), None, 0.5])
NESTED = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=3)
    | st.sampled_from([np.float64(0.1), np.float32(0.1), np.int8(3), {"x", "y"}, torch.int8])
    | st.builds(Made, st.sampled_from(KINDS), st.sampled_from([(), (0,), (3,), (5, 2)])),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS, inner, max_size=4)
        | st.dictionaries(KEYS, inner, max_size=2).map(collections.OrderedDict)
    ),
    max_leaves=8,
)


def made(value):
    if isinstance(value, dict):
        return type(value)({key: made(inner) for key, inner in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(map(made, value))
    return value.make() if isinstance(value, Made) else value


def assert_equal(got, want):
    if isinstance(want, torch.Tensor):
        assert got.layout == want.layout
        assert_same_bits(whole(got).to_dense(), whole(want).to_dense())
        return
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert_equal(list(got.items()), list(want.items()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            assert_equal(*pair)
    else:
        np.testing.assert_array_equal(got, want, strict=True)


def round_trip(folder, first, second):
    with shardtensor.init():
        model, other = Counting(2, 3), Counting(2, 3)
    optimizer, fresh = (torch.optim.SGD(m.parameters()) for m in (model, other))
    # The ranks have the same sharded tensors, and some values of their own.
    model.state, other.state = made(first), made(second)
    optimizer.state[model.weight] = {0: made(second), "own": [made(first), dist.get_rank()]}
    optimizer.state["steps"] = 3
    optimizer.param_groups[0].update(lr=np.float32(0.3), schedule={1: (np.float64(2), []), 2: {}})
    shardtensor.save(model, folder, optimizer=optimizer, extra=made(first))
    assert_equal(shardtensor.load(other, folder, optimizer=fresh), made(first))
    assert_equal(other.state, model.state)
    assert_equal(fresh.state[other.weight], optimizer.state[model.weight])
    assert fresh.state["steps"] == 3
    assert other.bias not in fresh.state
    assert_equal(fresh.state_dict()["param_groups"], optimizer.state_dict()["param_groups"])


@given(first=NESTED, second=NESTED)
@example(first=None, second=Made("array", (0,)))
@settings(max_examples=settings().max_examples * 3)
def test_nested_state_comes_back_equal(tmp_path_factory, first, second):
    ranks.run(2, round_trip, tmp_path_factory.getbasetemp() / "nested", first, second)


@on_ranks(2)
def test_what_could_not_be_loaded_is_refused_by_name_first(tmp_path):
    model = Counting(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    model.state = "good"
    shardtensor.save(model, tmp_path)
    model.state = {"table": {3: Made("plain", ()) if dist.get_rank() else 0}}
    with pytest.raises(CheckpointError, match=r"on rank 1: model._extra_state.table.3 holds"):
        shardtensor.save(model, tmp_path)
    model.state = DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,)), [Partial()])
    with pytest.raises(CheckpointError, match="_extra_state is placed as Partial"):
        shardtensor.save(model, tmp_path)
    model.state, optimizer.param_groups[0]["lr"] = None, dist.get_rank()
    with pytest.raises(CheckpointError, match="different settings for weight"):
        shardtensor.save(model, tmp_path, optimizer=optimizer)
    optimizer.param_groups[0]["lr"] = lambda: 0
    with pytest.raises(CheckpointError, match="the optimizer's lr holds"):
        shardtensor.save(model, tmp_path, optimizer=optimizer)
    shardtensor.load(model, tmp_path)
    assert model.state == "good"


@on_ranks(2)
def test_a_module_may_resize_its_buffers_as_it_loads(tmp_path):
    observer, fresh = PerChannelMinMaxObserver(), PerChannelMinMaxObserver()
    observer(torch.randn(3, 4))
    shardtensor.save(observer, tmp_path)
    shardtensor.load(fresh, tmp_path)
    assert_same_state(fresh, observer)


def stepped(model, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.25)
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    return optimizer


def with_experts(kind, seed):
    """Ranks 0 and 1 have one expert, and ranks 2 and 3 another under the same name."""
    torch.manual_seed(seed)
    with shardtensor.init():
        model = nn.ModuleDict({"router": nn.Linear(4, 2)})
    torch.manual_seed(seed + dist.get_rank() // 2)
    model["expert"] = nn.Linear(4, 3)
    if kind != "plain":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("experts", "shards"))["shards"]
        (shardtensor.shard if kind == "sharded" else fully_shard)(model["expert"], mesh=mesh)
    return model


def assert_same_training_state(model, optimizer, expected, expected_optimizer):
    twins = dict(expected.named_parameters())
    for name, parameter in model.named_parameters():
        state = optimizer.state[parameter]
        assert type(state["exp_avg"]) is type(parameter.detach())
        for got, want in zip(
            (parameter, *state.values()),
            (twins[name], *expected_optimizer.state[twins[name]].values()),
            strict=True,
        ):
            if isinstance(got, DTensor):  # by parts, since torch 2.11 cannot gather every layout
                if not isinstance(want, DTensor):
                    want = distribute_tensor(want.detach(), got.device_mesh, got.placements)
                got, want = got.to_local(), want.to_local()
            torch.testing.assert_close(whole(got), whole(want), rtol=1e-6, atol=1e-7)
    assert {group["lr"] for group in optimizer.param_groups} == {0.25}


def save_and_load_experts(kind, folder):
    model, other = with_experts(kind, 0), with_experts(kind, 7)
    optimizer, fresh = stepped(model), torch.optim.AdamW(other.parameters())
    shardtensor.save(model, folder, optimizer=optimizer)
    shardtensor.load(other, folder, optimizer=fresh)
    assert_same_training_state(other, fresh, model, optimizer)
    return whole(model["router"].weight).tolist()


def load_experts_elsewhere(folder):
    model = with_experts("plain", 7)
    with pytest.raises(CheckpointError, match=r"different values of expert.weight.*on 4 ranks"):
        shardtensor.load(model, folder)
    assert_same_state(model, with_experts("plain", 7))
    with pytest.warns(UserWarning, match="expert.bias, and these are now those of the first"):
        shardtensor.load(model, folder, strict=False)
    return whole(model["router"].weight).tolist()


@pytest.mark.parametrize("kind", ["plain", "sharded", "fsdp2"])
def test_different_tensors_under_one_name_are_all_kept(kind, tmp_path):
    routers = ranks.run(4, save_and_load_experts, kind, tmp_path)
    assert ranks.run(2, load_experts_elsewhere, tmp_path) == routers[:2]


def keep_statistics(folder, is_saving):
    norm, rank = nn.BatchNorm1d(2), dist.get_rank()
    if is_saving:
        norm.running_mean += rank + 1
        shardtensor.save(norm, folder)
        shardtensor.load(norm := nn.BatchNorm1d(2), folder)
    else:
        with pytest.warns(UserWarning, match="different values of running_mean, and"):
            shardtensor.load(norm, folder)
    return norm.running_mean[0].item()


def test_each_rank_gets_its_own_buffers_back_or_else_the_first_ranks(tmp_path):
    assert ranks.run(2, keep_statistics, tmp_path, True) == [1, 2]
    assert ranks.run(3, keep_statistics, tmp_path, False) == [1, 1, 1]


def layers(seed):
    torch.manual_seed(seed)
    return nn.ModuleDict({name: nn.Linear(12, 12) for name in "abcd"})


def laid_out(layout, seed):
    """This rank's stages of `layers`."""
    model, rank = layers(seed), dist.get_rank()
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    plan = {"a": ColwiseParallel(), "b": RowwiseParallel()}
    if layout == "sharded":
        return [shardtensor.shard(model)]
    if layout == "tensor parallel":  # and replicated by the user
        return [parallelize_module(model, grid["inner"], plan)]
    if layout == "fsdp2 over tensor parallel":
        parallelize_module(model, grid["inner"], plan)
        return [nn.ModuleDict({n: fully_shard(m, mesh=grid["outer"]) for n, m in model.items()})]
    if layout == "packed":  # a rank's rows are not one run
        places = [Replicate(), internals.StridedShard(0, split_factor=3)], [Shard(1), Shard(0)]
        for layer, placements in zip(model.values(), places, strict=False):
            layer.weight = nn.Parameter(distribute_tensor(layer.weight.data, grid, placements))
        return [model]
    stages = [nn.ModuleDict({name: model[name]}) for name in ("ac", "bd")[rank // 2]]
    return [shardtensor.shard(stage, grid["inner"]) for stage in stages]


LAYOUTS = ["sharded", "tensor parallel", "fsdp2 over tensor parallel", "packed", "stages"]


@pytest.mark.parametrize("saver", LAYOUTS)
@on_ranks(4)
def test_any_layout_loads_into_any_other(saver, tmp_path):
    dense, stages = layers(0), laid_out(saver, 0)
    dense_optimizer = stepped(dense)
    shardtensor.save(stages, tmp_path, optimizer=list(map(stepped, stages)))
    for loader in LAYOUTS:
        stages = laid_out(loader, 1)
        optimizers = [torch.optim.AdamW(stage.parameters()) for stage in stages]
        shardtensor.load(stages, tmp_path, optimizer=optimizers)
        for stage, optimizer in zip(stages, optimizers, strict=True):
            assert_same_training_state(stage, optimizer, dense, dense_optimizer)


@on_ranks(2)
def test_loading_inside_gathered_fills_the_whole(tmp_path):
    shardtensor.save(layers(0), tmp_path)
    model = shardtensor.shard(layers(1))
    with shardtensor.gathered(model):
        shardtensor.load(model, tmp_path)
        assert_same_state(model, layers(0))
    assert isinstance(model["a"].weight, ShardedTensor)
    assert_same_state(model, layers(0))


@on_ranks(2)
def test_a_tensor_that_several_states_share_comes_back_as_one(tmp_path):
    with shardtensor.init():
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    optimizers = [torch.optim.SGD(model.parameters()) for _ in range(2)]
    shared = {"count": torch.tensor(3.0), "mean": torch.ones_like(model[0].weight)}
    for parameter in model.parameters():
        optimizers[0].state[parameter].update(shared, own=torch.tensor(3.0))
    shardtensor.save(model, tmp_path, optimizer=optimizers[0])
    shardtensor.load(model, tmp_path, optimizer=optimizers[1])
    first, second = optimizers[1].state.values()
    assert {key for key in first if first[key] is second[key]} == set(shared)
    assert isinstance(first["mean"], ShardedTensor) and first["mean"].sum() + first["count"] == 19
