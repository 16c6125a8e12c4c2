import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import version_1
from ranks import on_every_device, on_ranks
from saved_job import VERSIONS, build, make, train
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from twins import assert_same_bits, assert_same_state, build_twins, mlp

import shardtensor
from shardtensor import CheckpointError, ShardedTensor

every_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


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


@on_every_device(2)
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


@on_every_device(3)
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
@on_every_device(2)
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
        with pytest.warns(UserWarning, match=how):
            shardtensor.load(model, tmp_path, strict=False)
        assert_same_state(model[0], saved[0])


@on_every_device(2)
def test_extra_must_load_without_running_code(tmp_path):
    with pytest.raises(CheckpointError, match="`extra`"):
        shardtensor.save(make("sharded", 0)[0], tmp_path, extra=Path("x"))
    assert not list(tmp_path.iterdir())


@on_every_device(2)
def test_what_only_one_side_has_is_reported(tmp_path):
    model, optimizer = make("sharded", 0)
    train(model, optimizer, range(1))
    shardtensor.save(model, tmp_path, optimizer=optimizer)
    smaller = make("sharded", 1)[0][:3]
    optimizer = torch.optim.AdamW(smaller[0].parameters())
    with pytest.raises(CheckpointError, match=r"The model lacks count, 3.weight") as refusal:
        shardtensor.load(smaller, tmp_path, optimizer=optimizer)
    assert "strict" not in str(refusal.value)
    with pytest.warns(
        UserWarning, match=r"model lacks count, .* No optimizer has 3.bias, 3.weight"
    ):
        shardtensor.load(smaller, tmp_path, optimizer=optimizer, strict=False)
    assert len(optimizer.state) == 2


@on_every_device(1)
def test_groups_pair_by_their_parameters(tmp_path):
    model = mlp()

    def adam(*groups):
        return torch.optim.Adam(
            {"params": model[a:b].parameters(), "lr": lr} for a, b, lr in groups
        )

    shardtensor.save(model, tmp_path, optimizer=adam((0, 1, 0.1), (1, 5, 0.2)))
    shardtensor.load(model, tmp_path, optimizer=(split := adam((3, 5, 1), (0, 1, 1), (1, 3, 1))))
    assert [group["lr"] for group in split.param_groups] == [0.2, 0.1, 0.2]
    for other in (adam((0, 5, 1)), adam((0, 1, 1), (1, 3, 2), (3, 5, 3))):
        with pytest.raises(CheckpointError, match="shares its parameter group"):
            shardtensor.load(model, tmp_path, optimizer=other)


def with_wrappers(kind):
    model, _ = make("plain" if kind == "ddp" else "sharded", len(kind))
    if kind == "recomputed":
        model[0] = checkpoint_wrapper(model[0])
    elif kind == "compiled":
        model[3] = torch.compile(model[3], backend="eager")
    model = nn.parallel.DistributedDataParallel(model) if kind == "ddp" else model
    return model, torch.optim.AdamW(model.named_parameters(), lr=0.1)


@on_ranks(2)
def test_names_do_not_depend_on_wrappers(tmp_path):
    kinds = ["recomputed", "bare", "ddp", "compiled"]
    for saver, loader in itertools.pairwise([*kinds, kinds[0]]):
        model, optimizer = with_wrappers(saver)
        for parameter in model.parameters():
            parameter.grad = parameter.detach() + 1
        optimizer.step()
        shardtensor.save(model, tmp_path, optimizer=optimizer)
        other, fresh = with_wrappers(loader)
        names = fresh.param_groups[0]["param_names"]
        shardtensor.load(other, tmp_path, optimizer=fresh)
        assert fresh.param_groups[0]["param_names"] == names
        for got, want in zip(other.parameters(), model.parameters(), strict=True):
            assert_same_bits(got, want)
            assert_same_bits(fresh.state[got]["exp_avg"], optimizer.state[want]["exp_avg"])


class Both(list):
    def __init__(self, model):
        weights, biases = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        super().__init__([torch.optim.Muon(weights, lr=0.05), torch.optim.AdamW(biases, lr=0.02)])

    def step(self):
        for optimizer in self:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()


@pytest.mark.filterwarnings("ignore:Muon gathers whole tensors")
@on_every_device(2)
def test_several_optimizers_resume_in_any_order(tmp_path):
    model, other = make("sharded", 0)[0], make("sharded", 1)[0]
    optimizers, fresh = Both(model), Both(other)
    train(model, optimizers, range(2))
    shardtensor.save(model, tmp_path, optimizer=optimizers)
    with pytest.raises(CheckpointError, match=r"No optimizer has 0.weight"):
        shardtensor.load(other, tmp_path, optimizer=fresh[1])
    with pytest.raises(CheckpointError, match="in two optimizers"):
        shardtensor.save(
            model, tmp_path, optimizer=[*optimizers, torch.optim.SGD(model.parameters())]
        )
    shardtensor.load(other, tmp_path, optimizer=fresh[::-1])
    assert train(other, fresh, range(2, 5)) == train(model, optimizers, range(2, 5))


@pytest.mark.parametrize("wrapper", ["bare", "recomputed", "ddp"])
@every_version
@on_every_device(3)
def test_training_resumes_from_earlier_releases(wrapper, folder):
    expected = json.loads((folder / "losses.json").read_text())[wrapper]
    for now in {wrapper: None, "bare": None}:
        model, optimizer = version_1.make(now)
        assert shardtensor.load(model, folder / wrapper, optimizer=optimizer) == {"step": 3}
        assert getattr(model, "module", model)[2].state == {"seen": 3}
        assert version_1.train(model, optimizer) == pytest.approx(expected, rel=1e-4)


@every_version
@on_ranks(2)
def test_the_trainer_resumes_from_earlier_releases(tmp_path, folder):
    expected = json.loads((folder / "losses.json").read_text())["trainer"]
    losses = version_1.fine_tune(str(tmp_path), str(folder / "trainer" / "checkpoint-2"))
    assert losses == pytest.approx(expected, rel=1e-3)


@on_every_device(2)
def test_a_save_replaces_a_folder_of_format_version_1(tmp_path):
    if dist.get_rank() == 0:
        shutil.copytree(VERSIONS[0] / "bare", tmp_path, dirs_exist_ok=True)
    model, _ = make("sharded", 0)
    shardtensor.save(model, tmp_path)
    shardtensor.load(model, tmp_path)
    assert len(list(tmp_path.iterdir())) == 3


@on_every_device(1)
def test_a_path_is_never_taken_for_another(tmp_path):
    model, dense = build_twins(mlp)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        patch.setenv("HOME", str(tmp_path / "home"))
        for path in ("~/run", "memory://bucket/run", f"file://{tmp_path}/home/url", "home/[a]::b"):
            shardtensor.save(model, path)
            other = mlp()
            shardtensor.load(other, path)
            assert_same_state(other, dense)
        for path, remedy in {"gs://b/run": "gcsfs", Path("s3://b/run"): "as a string"}.items():
            with pytest.raises(shardtensor.UsageError, match=remedy):
                shardtensor.save(model, path)
    assert [file.name for file in tmp_path.iterdir()] == ["home"]
    assert {file.name for file in (tmp_path / "home").iterdir()} == {"run", "url", "[a]::b"}


@on_every_device(2)
def test_a_learning_rate_that_is_a_tensor_comes_back_on_its_device(tmp_path):
    model, _ = build_twins(mlp)
    saved, fresh = (torch.optim.SGD(model.parameters(), torch.tensor(lr)) for lr in (0.5, 0.1))
    shardtensor.save(model, tmp_path, optimizer=saved)
    shardtensor.load(model, tmp_path, optimizer=fresh)
    torch.testing.assert_close(fresh.param_groups[0]["lr"], torch.tensor(0.5))
