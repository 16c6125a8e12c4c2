"""What Lightning promises of its checkpoints holds for ours."""

import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from places import reach
from twins import assert_close, assert_same_state, mlp, whole

import shardtensor
from shardtensor.checkpoint import commit

lightning = pytest.importorskip("lightning")
callbacks, plugins = lightning.pytorch.callbacks, lightning.pytorch.plugins
pytestmark = pytest.mark.filterwarnings(
    "ignore:You're resuming from a checkpoint that ended before"
)


class Module(lightning.LightningModule):
    def __init__(self, data="rows"):
        super().__init__()
        self.save_hyperparameters()
        self.body = mlp()

    def training_step(self, inputs):
        return (self.body(inputs) - 1).square().mean()

    test_step = training_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(80.0).view(16, 5).sin(), 2)

    test_dataloader = train_dataloader


def trainer(steps, *savers, is_ours=True, **options):
    os.environ["WORLD_SIZE"] = str(dist.get_world_size())  # which Lightning removes
    return lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=shardtensor.lightning.ShardTensorStrategy() if is_ours else "ddp",
        max_steps=steps,
        callbacks=list(savers),
        enable_checkpointing=bool(savers),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"logger": False, **options},
    )


def loaded(path, **options):
    run = trainer(1, use_distributed_sampler=False)
    run.test(module := Module(), ckpt_path=path, verbose=False, **options)
    return module


def take_turns_under_one_name(place):
    path = reach(place) + "/model.ckpt"
    (run := trainer(1)).fit(module := Module())
    for turn, is_file in enumerate([False, True, False, False, True]):
        module.body[0].bias.data.fill_(turn)
        run.save_checkpoint(path, weights_only=is_file)
        assert_same_state(loaded(path), module)
    if "://" not in path:
        assert os.listdir(place[0]) == ["model.ckpt"]


def test_files_and_folders_replace_each_other(place):
    ranks.run_afresh(2, take_turns_under_one_name, place)


def resume_from_ddp_and_keep_the_last(folder, last):
    def saver():
        return callbacks.ModelCheckpoint(folder, "{step}", save_last=last)

    trainer(4, saver(), is_ours=False).fit(Module())
    trainer(12, saver()).fit(module := Module(), ckpt_path="last")
    (again := trainer(12, saver())).fit(other := Module(), ckpt_path="last")
    assert again.global_step == 12
    assert_same_state(other, module)
    assert set(os.listdir(folder)) - {"step=4.ckpt"} == {"last.ckpt", "step=12.ckpt"}


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")
@pytest.mark.parametrize("last", [True, "link"])
def test_a_run_goes_on_from_ddps_last_checkpoint(last, tmp_path):
    ranks.run_afresh(2, resume_from_ddp_and_keep_the_last, tmp_path, last)


def fail_in_a_save(folder):
    (run := trainer(1)).fit(Module())
    with (
        mock.patch.object(commit, "finish", side_effect=OSError("disk full")),
        pytest.raises(shardtensor.CheckpointError, match="disk full"),
    ):
        run.save_checkpoint(folder / "last.ckpt")
    assert not (folder / "last.ckpt").exists()
    run.save_checkpoint(folder / "last.ckpt")
    assert os.listdir(folder) == ["last.ckpt"]

    (folder / "last.ckpt" / "notes.txt").touch()
    with pytest.raises(shardtensor.CheckpointError, match=r"holds notes\.txt"):
        run.save_checkpoint(folder / "last.ckpt", weights_only=True)
    (folder / "last.ckpt" / ".metadata").unlink(missing_ok=True)
    with pytest.raises(shardtensor.CheckpointError, match="has the data files of a checkpoint"):
        loaded(folder / "last.ckpt")


def test_a_name_holds_a_whole_checkpoint_or_none(tmp_path):
    ranks.run_afresh(2, fail_in_a_save, tmp_path)


class Forgetful(Module):
    def on_load_checkpoint(self, checkpoint):
        self.seen, checkpoint["optimizer_states"] = checkpoint["hyper_parameters"], []


def save_objects(folder):
    (run := trainer(3)).fit(Module(Path("data")))
    run.save_checkpoint(folder / "a.ckpt")
    with pytest.raises(Exception, match="Weights only load failed"):
        loaded(folder / "a.ckpt")
    for kind, steps in ((Module, 4), (Forgetful, 1)):
        (run := trainer(4)).fit(module := kind(), ckpt_path=folder / "a.ckpt", weights_only=False)
        assert {float(state["step"]) for state in run.optimizers[0].state.values()} == {steps}
    assert module.seen["data"] == Path("data")


def test_objects_load_only_when_trusted_and_a_hook_may_drop_the_optimizers(tmp_path):
    ranks.run_afresh(2, save_objects, tmp_path)


class Editing(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["eps"] = 0.5

    def on_load_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.003


class Dropping(Module):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["optimizer_states"] = []


class HalfFrozen(Module):
    def configure_optimizers(self):
        return torch.optim.Adam((p for p in self.parameters() if p.requires_grad), lr=0.1)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.body[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.body[0], optimizer)


def resume_beside_ddp(folder):
    for kind in (Editing, Dropping, HalfFrozen):
        results = []
        for is_ours in (True, False):
            torch.manual_seed(0)
            path = folder / f"{kind.__name__} {is_ours}.ckpt"
            for steps, start in ((8, None), (12, path)):
                run = trainer(steps, is_ours=is_ours)
                run.callbacks += [Thawing()] * (kind is HalfFrozen)
                run.fit(module := kind(), ckpt_path=start)
                run.save_checkpoint(path)
            results.append(module)
        if kind is not HalfFrozen:  # DDP does not average what was frozen at its start
            assert_same_state(*results, assert_close, atol=1e-4, rtol=0)
        assert len(results[0].trainer.optimizers[0].param_groups) == 1 + (kind is HalfFrozen)


def test_hooks_and_callbacks_may_change_the_optimizers(tmp_path):
    ranks.run_afresh(2, resume_beside_ddp, tmp_path)


def use_takers_of_files(folder):
    class Wrapping(plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            super().save_checkpoint({"inside": checkpoint}, *args, **kwargs)

        def load_checkpoint(self, *args, **kwargs):
            return super().load_checkpoint(*args, **kwargs)["inside"]

    class Uploading(lightning.pytorch.loggers.CSVLogger):
        _log_model = True

    uploading = {"logger": Uploading(folder), "log_every_n_steps": 1}
    for name, options in {"plugin": {"plugins": [Wrapping()]}, "logger": uploading}.items():
        trainer(2, saver := callbacks.ModelCheckpoint(folder / name), **options).fit(Module())
        assert os.path.isfile(saver.best_model_path)
        (run := trainer(3, **options)).fit(Module(), ckpt_path=saver.best_model_path)
        assert {float(state["step"]) for state in run.optimizers[0].state.values()} == {3}
    (run := trainer(1, plugins=[plugins.AsyncCheckpointIO()])).fit(module := Module())
    for is_file in (True, False, True):
        run.save_checkpoint(folder / "a.ckpt", weights_only=is_file)
    assert_same_state(loaded(folder / "a.ckpt"), module)


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`, callbacks")
def test_what_takes_only_files_gets_one(tmp_path):
    ranks.run_afresh(2, use_takers_of_files, tmp_path)


def under_slurm(folder):
    rank = str(dist.get_rank())
    os.environ.update(SLURM_NTASKS="2", SLURM_JOB_ID="7", SLURM_JOB_NAME="a", SLURM_NODEID="0")
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS_PER_NODE="2")

    def warn(layer, _):
        if run.global_step == 2 + dist.get_rank():  # in the middle of forward, and not together
            signal.raise_signal(signal.SIGUSR1)

    torch.manual_seed(0)
    module, connector = Module(), lightning.pytorch.trainer.connectors.signal_connector
    module.body[2].register_forward_pre_hook(warn)
    with mock.patch.object(connector, "call", return_value=0) as scontrol:
        (run := trainer(7, default_root_dir=folder)).fit(module)
    assert [name for name in os.listdir(folder) if "ckpt" in name] == ["hpc_ckpt_1.ckpt"]
    assert shardtensor.load(Module(), folder / "hpc_ckpt_1.ckpt")["global_step"] == 3
    (run := trainer(4, default_root_dir=folder)).fit(Module())
    assert run.ckpt_path.endswith("hpc_ckpt_1.ckpt")
    return scontrol.call_count


def test_slurms_warning_saves_between_steps_and_requeues_once(tmp_path):
    assert ranks.run_afresh(2, under_slurm, tmp_path) == [1, 0]


def fail(folder, failing, is_synced):
    class Failing(Module):
        def training_step(self, inputs):
            if self.global_step == 2:
                self.before = whole(self.body[0].weight)
                if self.global_rank in failing:
                    raise ValueError("a bad batch")
            self.log("loss", loss := super().training_step(inputs), sync_dist=is_synced)
            return loss

    saver = callbacks.OnExceptionCheckpoint(folder)
    with pytest.raises(ValueError if dist.get_rank() in failing else Exception):
        trainer(4, saver).fit(module := Failing())
    torch.save(module.before, folder / f"{dist.get_rank()}.pt")
    if len(failing) == 1:
        os._exit(1)  # the other rank is still waiting in its forward


def resume_after_the_failure(folder):
    module = loaded(folder / "on_exception.ckpt")
    assert torch.equal(whole(module.body[0].weight), torch.load(folder / "0.pt"))
    (run := trainer(3)).fit(Module(), ckpt_path=folder / "on_exception.ckpt")
    assert {float(state["step"]) for state in run.optimizers[0].state.values()} == {3}


@pytest.mark.filterwarnings("ignore:`.fit.ckpt_path=None.` was called without a model")
@pytest.mark.filterwarnings("ignore:.fit.ckpt_path=.last.. is set, but there is no last")
@pytest.mark.parametrize(("failing", "is_synced"), [([0], False), ([0], True), ([0, 1], True)])
def test_an_exception_leaves_a_checkpoint(failing, is_synced, tmp_path):
    ranks.run_doomed(2, fail, tmp_path, failing, is_synced, patience=0)
    assert (tmp_path / "on_exception.ckpt").is_dir() == (len(failing) == 2)
    ranks.run_afresh(2, resume_after_the_failure, tmp_path)
