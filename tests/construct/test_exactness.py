"""What generated constructors seldom reach: settings, copies of modules, gaps and aliases."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from loops import mean_square
from ranks import on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_cut,
    assert_same_bits,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
    no_gather,
)

import shardtensor
from shardtensor import ShardedTensor
from shardtensor.training.summary import bytes_on_rank


@on_ranks(2)
def test_a_lazy_weight_is_computed_under_the_settings_of_its_constructor():
    def build():
        return nn.ParameterList([(torch.rand(300, 300) < 0.1) * 0.03, torch.rand(300, 300) * 1e-38])

    model, dense = build_twins(build, lazy=True)
    torch.set_default_dtype(torch.bfloat16)
    flushes = torch.set_flush_denormal(True)
    try:
        shardtensor.materialize(model)
        assert torch.get_default_dtype() == torch.bfloat16
        assert not flushes or torch.tensor(2e-38, dtype=torch.float32) / 4 == 0
    finally:
        torch.set_default_dtype(torch.float32)
        torch.set_flush_denormal(False)
    assert_same_state(model, dense)


def reloaded(module, **options):
    torch.save(module, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "torch.load": reloaded,
    "legacy torch.load": lambda module: reloaded(module, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize("how", COPIERS)
@on_ranks(2)
def test_copies_of_a_plain_module_are_sharded(how, is_attached):
    def block_of(rank):
        torch.manual_seed(rank)
        block = nn.Sequential(mlp(), nn.Linear(7, 7))
        block[1].weight = block[0][2].weight
        return block

    blocks = [block_of(0), own := block_of(dist.get_rank())]  # the first rank's values count

    def build():
        block = blocks.pop(0)
        if not is_attached:
            return COPIERS[how](block)
        return nn.ModuleList([nn.Linear(5, 2), *(COPIERS[how](block) for _ in range(3))])

    model, dense = build_twins(build)
    assert_same_state(model, dense)
    assert_cut(model)
    assert len(list(model.parameters())) == len(list(dense.parameters()))
    assert not any(isinstance(parameter, ShardedTensor) for parameter in own.parameters())


@pytest.mark.parametrize("how", COPIERS)
@on_ranks(2)
def test_copies_stay_plain_where_init_is_disabled(how):
    block = mlp()
    with shardtensor.init():
        with shardtensor.init(enabled=False):
            teacher = COPIERS[how](block)
        model = nn.ModuleList([teacher, mlp()])
    assert not any(isinstance(parameter, ShardedTensor) for parameter in model[0].parameters())


def with_gaps():
    model = mlp()
    model[2].weight = nn.Parameter(torch.randn(7, 21)[:, 2::3])
    model[4].weight = nn.Parameter(torch.randn(1, 7).expand(3, 7), requires_grad=False)
    return model


@pytest.mark.parametrize("is_built_plain", [False, True])
@on_ranks(2, 3)
def test_parameters_with_gaps_train_and_are_saved(is_built_plain, tmp_path):
    model, dense = build_twins(with_gaps)
    if is_built_plain:
        torch.manual_seed(dist.get_rank())
        model = shardtensor.shard(with_gaps())
    assert [p.stride() for p in model.parameters()] == [p.stride() for p in dense.parameters()]
    own = dense[2].weight.chunk(dist.get_world_size())[dist.get_rank()]
    assert_same_bits(model[2].weight.to_local(), own)
    held = model[2].weight.to_local().untyped_storage().nbytes()
    assert bytes_on_rank(model[2].weight, dist.get_rank()) == held > own.nbytes
    optimizers = [torch.optim.AdamW(m.parameters(), foreach=True) for m in (model, dense)]
    backward_twins(shardtensor.wrap(model), dense, mean_square)
    with no_gather():
        for optimizer in optimizers:
            optimizer.step()
    assert_same_state(model, dense, assert_close)
    shardtensor.save(model, tmp_path, optimizer=optimizers[0])
    with shardtensor.init():
        other = with_gaps()
    shardtensor.load(other, tmp_path, optimizer=torch.optim.AdamW(other.parameters()))
    assert_same_state(other, model)


@on_ranks(2)
def test_torch_sees_which_tensors_share_memory():
    def answers(model):
        weight = model[0].weight
        others = weight.data, weight.detach()[1], nn.Parameter(weight.data), weight.data.clone()
        return [torch._C._is_alias_of(weight, other) for other in (*others, model[0].bias)]

    model, dense = build_twins(mlp)
    assert answers(model) == answers(dense) == [True, True, True, False, False]


@on_ranks(2)
def test_an_identity_is_written_to_a_view():
    def build():
        layer = nn.GRU(4, 4)
        for gate in layer.weight_hh_l0.chunk(3):
            nn.init.eye_(gate)
        return layer

    assert_same_state(*build_twins(build))


@on_ranks(2)
def test_the_error_for_draws_that_differ_by_rank_names_the_seed():
    with shardtensor.init():
        layer = nn.Linear(4, 4)
    layer.weight.data.copy_(batch(0, step=dist.get_rank(), width=4)[0])
    with pytest.raises(shardtensor.DivergenceError, match="same seed"):
        layer(torch.ones(4))
