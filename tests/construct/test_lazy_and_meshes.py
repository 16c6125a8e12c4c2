import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.multiprocessing.reductions import StorageWeakRef
from twins import assert_same_bits, assert_same_state, build_twins, mlp, tensor_twins, tiny_config

import shardtensor
from shardtensor import ShardedTensor


@on_every_device(3)
def test_a_lazy_model_fills_in_any_order_whatever_the_generator_does():
    from transformers import AutoModelForCausalLM

    model, dense = build_twins(
        lambda: AutoModelForCausalLM.from_config(tiny_config("llama")), lazy=True
    )
    twin = copy.deepcopy(model).double()
    assert "not materialized" in repr(model.lm_head.weight)
    assert not any(p.is_materialized for p in (*model.parameters(), *twin.parameters()))
    torch.manual_seed(dist.get_rank())
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        for parameter in reversed(list(model.parameters())):
            assert shardtensor.materialize(parameter).is_materialized
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_state(model, dense)
    assert_same_state(twin, dense.double())
    model.lm_head.weight.data.add_(1)  # it has not become an inference tensor


@on_every_device(2)
def test_only_what_the_constructor_reads_is_filled_early():
    def build():
        model = mlp()
        model.scale = model[0].weight.sum().item()
        model.token = nn.Parameter(torch.randn(5, 3) * 0.02)
        model.steps = nn.Parameter(torch.arange(6.0))
        nn.init.trunc_normal_(model[2].weight, std=0.02)
        model[4].weight.data[1] = torch.arange(7.0)
        return model

    model, dense = build_twins(build, lazy=True)
    filled = [name for name, p in model.named_parameters() if p.is_materialized]
    assert filled == ["0.weight"], filled
    assert_same_state(model, dense)


@pytest.mark.parametrize("lazy", [False, True])
@on_every_device(4)
def test_each_part_is_placed_on_its_own_mesh(lazy):
    model, dense = build_twins(mlp, lazy=lazy)
    rank, grid = dist.get_rank(), init_device_mesh("cpu", (2, 2))
    with shardtensor.trace() as record:
        shardtensor.shard(model[0], DeviceMesh("cpu", [1, 2]))
        shardtensor.shard(model[2], grid, [Replicate(), Shard(0)])
        shardtensor.shard(model[4].weight, placements=[Replicate()])
        shardtensor.materialize(model)
    assert bool(record.events) != lazy
    assert model[2].weight.placements == (Replicate(), Shard(0))
    assert_same_bits(model[2].weight.to_local(), dense[2].weight.chunk(2)[rank % 2])
    assert_same_bits(model[4].weight.to_local(), dense[4].weight)
    assert model[0].weight.shape == (7, 5)
    if rank in (1, 2):
        assert_same_state(model[0], dense[0])
    else:
        assert model[0].weight.to_local().numel() == 0
        with pytest.raises(
            shardtensor.PlacementError, match=r"0\.weight, which lives on ranks 1, 2"
        ):
            model[0].weight.sum()
    assert_same_state(shardtensor.shard(model, init_device_mesh("cpu", (4,))), dense)


@pytest.mark.parametrize("as_groups", [False, True])
@on_every_device(3)
def test_pipeline_stages_get_their_single_process_weights(as_groups):
    def stage():
        layer = nn.Linear(9, 9)
        nn.init.trunc_normal_(layer.weight, a=-1, b=1)  # draws until it likes what it reads
        layer.token = nn.Parameter(torch.zeros(1, 9))
        nn.init.trunc_normal_(layer.token.data.add_(1), a=-1, b=1)
        return layer

    meshes = [dist.new_group(own) if as_groups else DeviceMesh("cpu", own) for own in ([0, 1], [2])]
    dense, stages = [stage(), stage()], []
    state = torch.get_rng_state()
    torch.manual_seed(0)
    for mesh in meshes:
        with shardtensor.init(mesh):
            stages.append(stage())
    assert torch.equal(torch.get_rng_state(), state)
    own = dist.get_rank() // 2
    assert_same_state(stages[own], dense[own])
    assert stages[1 - own].weight.to_local().numel() == 0


@on_every_device(2)
def test_replicas_are_equal_whatever_the_seeds():
    dense = mlp()
    torch.manual_seed(dist.get_rank())
    with shardtensor.init(placements=[Replicate()]):
        model = mlp()
    assert_same_bits(model[4].weight.to_local(), dense[4].weight)


@on_every_device(2)
def test_unsupported_placements_are_refused_with_the_reason():
    for placements, reason in (
        ([Partial()], "terms of a sum"),
        ([Shard(1)], "to_dtensor"),
        ([], "one entry"),
    ):
        with pytest.raises(shardtensor.PlacementError, match=reason):
            shardtensor.shard(torch.ones(2, 2), placements=placements)
    with pytest.raises(shardtensor.PlacementError, match="even chunks"):
        tensor_twins(6, 2)[0][1:3].to_local()


@on_every_device(3)
def test_dtensors_share_memory_both_ways():
    tensor, dense = tensor_twins(4, 6)
    tensor.to_dtensor().mul_(2)
    assert_same_bits(tensor, dense * 2)
    assert tensor.t().placements == (Shard(1),)
    assert_same_bits(
        tensor.to_dtensor([Shard(1)]).to_local(), dense.chunk(3, 1)[dist.get_rank()] * 2
    )

    dtensor = distribute_tensor(dense, tensor.device_mesh, [Shard(0)])
    ShardedTensor.from_dtensor(dtensor)[3].zero_()
    dense[3] = 0
    assert_same_bits(dtensor.full_tensor(), dense)


@on_every_device(2)
def test_a_long_recipe_gives_the_dense_bits_block_by_block():
    def build():
        layer = nn.Linear(1499, 1501, bias=False)
        weight = layer.weight.data
        layer.derived = nn.Parameter((weight.sigmoid() * weight).mul_(3).bfloat16())
        return layer

    model, dense = build_twins(build, lazy=True)
    assert not model.derived.is_materialized
    assert_same_state(model, dense)


@on_every_device(2)
def test_a_long_chain_of_lazy_results_does_not_overflow_the_stack():
    model, dense = build_twins(lambda: nn.Linear(4, 4), lazy=True)
    got, want = model.weight.data, dense.weight.data
    for _ in range(1000):
        got, want = got + 1, want + 1
    assert_same_bits(got, want)


@on_ranks(2)
def test_a_lazy_table_that_is_copied_in_by_rows_keeps_few_of_them():
    rows = []
    with shardtensor.init(lazy=True):
        table = nn.Embedding(64, 16384)
        for at in range(64):
            table.weight.data[at] = torch.tensor([float(at)] * 16384)
            rows.append(table.weight._store._contents)
    assert max(contents.kept_bytes for contents in rows if contents) == 1 << 20
    assert table.weight.is_materialized and table.weight[:, 0].tolist() == list(range(64))


@pytest.mark.parametrize("how", ["assigned", "joined"])
@on_ranks(2)
def test_plain_values_that_come_through_temporaries_count_as_kept(how):
    def build():
        blocks = [torch.zeros(2, 65536) for _ in range(4)]
        for at, block in enumerate(blocks):
            block[0], block[1] = torch.tensor([[float(at)] * 65536] * 2)
        table = nn.Parameter(torch.cat(blocks) if how == "joined" else torch.empty(8, 65536))
        model = nn.ParameterList([table])
        for at, block in enumerate(blocks if how == "assigned" else ()):
            table.data[2 * at : 2 * at + 2] = block
        return model

    model, dense = build_twins(build, lazy=True)
    assert model[0].is_materialized
    assert_same_state(model, dense)


@on_ranks(2)
def test_a_lazy_parameter_from_a_slice_does_not_keep_the_rest():
    base = torch.randn(1000, 100)
    want, memory = base[:4].clone(), StorageWeakRef(base.untyped_storage())
    with shardtensor.init(lazy=True):
        model = nn.ParameterList([base[:4]])
        del base
    assert memory.expired() and not model[0].is_materialized
    assert_same_bits(model[0], want)
