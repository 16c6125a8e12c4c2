import errno
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from twins import assert_close, assert_same_state, backward_twins, batch, build_twins, mlp

import shardtensor
from shardtensor import CheckpointError, ShardedTensor


def build():
    model = mlp().insert(2, nn.Dropout(0.2)).append(nn.Linear(3, 1))
    model.register_buffer("count", torch.randn(2))
    return model


def train(model, optimizer, steps, rank=0):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(model(batch(rank, step)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def make(kind, seed):
    torch.manual_seed(seed)
    with shardtensor.init(lazy=kind == "lazy", enabled=kind in ("sharded", "lazy")):
        model = build().eval()
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.1 + seed)


def save_as(kind, folder):
    model, optimizer = make(kind, 0)
    train(model, optimizer, range(2))
    if kind == "fsdp2":
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=folder)
    else:
        shardtensor.save(model, folder, optimizer=optimizer, extra={"rank": dist.get_rank()})
    return train(model, optimizer, range(2, 5))


def load_as(kind, folder):
    model, optimizer = make(kind, 1)
    extra = None
    if kind == "fsdp2":
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        extra = shardtensor.load(model, folder, optimizer=optimizer)
        assert isinstance(optimizer.state[model[0].weight]["exp_avg"], ShardedTensor) == (
            kind != "plain"
        )
    return train(model, optimizer, range(2, 5)), extra


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        *(
            (("sharded", 3), loader)
            for loader in [("sharded", 1), ("lazy", 2), ("sharded", 4), ("fsdp2", 2), ("plain", 1)]
        ),
        (("fsdp2", 2), ("sharded", 3)),
        (("plain", 1), ("sharded", 3)),
    ],
    ids=str,
)
def test_training_goes_on_at_any_world_size_and_in_any_form(saver, loader, tmp_path):
    expected = ranks.run(saver[1], save_as, saver[0], tmp_path)[0]
    for losses, extra in ranks.run(loader[1], load_as, loader[0], tmp_path):
        assert losses == pytest.approx(expected, rel=1e-4)
        assert extra == (None if "fsdp2" in (saver[0], loader[0]) else {"rank": 0})


@on_ranks(2)
def test_resuming_is_exact_with_dropout(tmp_path):
    rank = dist.get_rank()
    model, optimizer = make("sharded", 0)
    torch.manual_seed(rank)
    train(model.train(), optimizer, range(2), rank)
    shardtensor.save(model, tmp_path, optimizer=optimizer)
    expected = train(model, optimizer, range(2, 6), rank)
    model, optimizer = make("sharded", 1)
    shardtensor.load(model, tmp_path, optimizer=optimizer)
    assert train(model.train(), optimizer, range(2, 6), rank) == expected


@on_ranks(3)
def test_torchs_own_functions_take_a_sharded_state_dict(tmp_path):
    def odd():
        model = mlp()
        model.scalar, model.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.ones(0, 2))
        model.transposed = nn.Parameter(torch.randn(4, 5).t())
        return model

    model, dense = build_twins(odd)
    shardtensor.shard(model[0], DeviceMesh("cpu", [1, 2]))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    with shardtensor.init():
        first, second = odd(), odd()
    dcp.load(first.state_dict(), checkpoint_id=tmp_path)
    shardtensor.load(second, tmp_path)
    assert_same_state(first, dense)
    assert_same_state(second, dense)


def damage(folder, how):
    file = max(folder.glob("*.distcp"), key=lambda path: path.stat().st_size)
    if how == "truncated":
        os.truncate(file, file.stat().st_size // 2)
    elif how == "missing":
        file.unlink()
    elif how == "damaged":
        (folder / ".metadata").write_bytes(b"\x80")
    elif how == "no .metadata":
        (folder / ".metadata").unlink()


@pytest.mark.parametrize(
    "how",
    [
        "truncated",
        "missing",
        "damaged",
        "no .metadata",
        "shape",
        "lacks 9.weight",
        "kind of optimizer",
    ],
)
@on_ranks(2)
def test_a_checkpoint_that_does_not_fit_changes_nothing(how, tmp_path):
    saved, optimizer = make("sharded", 1)
    shardtensor.save(saved, tmp_path, optimizer=optimizer)
    if dist.get_rank() == 0:
        damage(tmp_path, how)
    dist.barrier()

    def other():
        model = build()
        if how == "shape":
            model[-1] = nn.Linear(3, 2)
        if how.startswith("lacks"):
            model.add_module("9", nn.Linear(1, 1))
        return model

    model, dense = build_twins(other)
    optimizer = torch.optim.SGD(model.parameters()) if "optimizer" in how else None
    with pytest.raises(CheckpointError, match=how):
        shardtensor.load(model, tmp_path, optimizer=optimizer)
    assert_same_state(model, dense)
    if how.startswith("lacks"):
        shardtensor.load(model, tmp_path, strict=False)
        assert_same_state(model[0], saved[0])


@on_ranks(2)
def test_extra_must_load_without_running_code(tmp_path):
    with pytest.raises(CheckpointError, match="`extra`"):
        shardtensor.save(make("sharded", 0)[0], tmp_path, extra=Path("x"))
    assert not list(tmp_path.iterdir())


def save_seed(seed, folder):
    shardtensor.save(make("sharded", seed)[0], folder)


def seed_in(folder):
    model, _ = make("plain", 5)
    shardtensor.load(model, folder)
    return next(
        s
        for s in range(2)
        if all(map(torch.equal, model.parameters(), make("plain", s)[0].parameters()))
    )


def die_while_saving(folder, victim, countdown):
    """Kill one rank just before its `countdown`th change to the file system."""

    def count(event, arguments):
        nonlocal countdown
        is_change = event in ("os.rename", "os.remove", "os.mkdir") or (
            event == "open" and "w" in str(arguments[1])
        )
        if is_change and str(folder) in str(arguments[0]) and (countdown := countdown - 1) == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        sys.addaudithook(count)
    try:
        save_seed(1, folder)
    except shardtensor.ShardError:
        return "raised"


def test_a_rank_that_dies_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    seeds = []
    for victim in (1, 0):
        for countdown in range(1, 50):
            ranks.run(2, save_seed, 0, tmp_path)
            assert len(list(tmp_path.iterdir())) == 3  # and the last one's leftovers are gone
            outcomes = ranks.run_doomed(2, die_while_saving, tmp_path, victim, countdown)
            if outcomes[victim][0] == "ok":
                break
            assert outcomes[1 - victim] == ("ok", "raised")
            seeds += ranks.run(1, seed_in, tmp_path)
    assert seeds == sorted(seeds)
    assert seeds.count(0) > 5
    assert 1 in seeds


def save_to_a_full_disk(folder):
    if dist.get_rank() == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
    with pytest.raises(CheckpointError, match=rf"on rank 1.*{os.strerror(errno.EFBIG)}.*intact"):
        save_seed(1, folder)


def test_a_full_disk_is_an_error_on_every_rank(tmp_path):
    ranks.run(2, save_seed, 0, tmp_path)
    assert ranks.run_doomed(2, save_to_a_full_disk, tmp_path) == [("ok", None)] * 2
    assert ranks.run(1, seed_in, tmp_path) == [0]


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
    for _ in range(3):
        backward_twins(model, dense, lambda m, rank: m(batch(rank)).square().mean())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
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
