import pytest
import torch
import torch.distributed as dist
from loops import train_twins
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard
from twins import assert_close, assert_same_state, build_twins, mlp

import shardtensor

FSDP_OPTIONS = {
    "default": {},
    "offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "precision": {"mp_policy": MixedPrecisionPolicy(torch.float64), "reshard_after_forward": False},
}


@pytest.mark.parametrize("name", [*FSDP_OPTIONS, "two dimensions"])
@on_ranks(4)
def test_fsdp2_takes_the_shards_and_trains_on(name):
    def tied():
        model = mlp().insert(3, nn.Linear(7, 7)).insert(3, nn.Linear(7, 7))
        model[4].weight = model[2].weight
        return model

    placed = {}
    if name == "two dimensions":
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        placed = {"mesh": mesh, "placements": [Replicate(), Shard(0)]}
    model, dense = build_twins(tied, **placed)
    address = model[0].weight.to_local().data_ptr()
    with shardtensor.trace() as record:
        shardtensor.to_fsdp2(model, **FSDP_OPTIONS.get(name, {}))
    assert not record.events
    assert isinstance(model[0].weight, DTensor)
    assert model[4].weight is model[2].weight
    assert dist.get_rank() > 0 or model[0].weight.to_local().data_ptr() == address
    optimizers = [torch.optim.Adam(twin.parameters(), lr=0.01) for twin in (model, dense)]
    train_twins(model, dense, optimizers, 3)
    for got, want in zip(model.parameters(), dense.parameters(), strict=True):
        assert_close(got.full_tensor(), want)


@on_ranks(2)
def test_what_fsdp2_cannot_take_is_refused_and_the_model_stays_as_it_was():
    model, dense = build_twins(mlp)
    with pytest.raises(shardtensor.UsageError, match="colour"):
        shardtensor.to_fsdp2(model, colour="red")
    model.gain = dense.gain = nn.Parameter(torch.ones(()))
    with pytest.raises(shardtensor.UnsupportedError, match="gain"):
        shardtensor.to_fsdp2(model)
    assert_same_state(model, dense)
