"""`shardtensor run`, on scripts that have never heard of shardtensor."""

import os
import re
import subprocess
import sys

import pytest

import scripts

RUN = "-m", "shardtensor", "run"
SCRIPT = """
import sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DDP(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)))
optimizer = torch.optim.SGD(model.parameters(), float(sys.argv[2]))
for _ in range(3):
    model(torch.randn(2, 4)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print(f"norm {model.module[0].weight.grad.norm():.4f}")
dist.destroy_process_group()
"""


def test_run_puts_our_class_in_the_place_of_torchs(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    got, want = (
        scripts.finish(scripts.start(2, *command, script, "--rate", 0.1))[0]
        for command in (RUN, [])
    )
    assert "shardtensor: sharded Sequential over 2 ranks. Rank 0 holds 80 B of its 160 B" in got
    assert [line for line in got.splitlines() if "norm" in line] == want.splitlines()[-3:]


def test_run_warns_of_a_script_that_makes_no_ddp():
    said = scripts.finish([scripts.Process(*RUN, "-m", "this")])[0]
    assert "Zen of Python" in said and "made no DistributedDataParallel" in said


@pytest.mark.parametrize("first", ["--local_rank=1", "--local-rank=1"])
def test_run_passes_on_the_local_rank_that_a_launcher_puts_first(first, tmp_path):
    (script := tmp_path / "train.py").write_text("import sys; print(sys.argv[1:])")
    (said,) = scripts.finish([scripts.Process("-m", "shardtensor", first, "run", script, "-x")])
    assert f"['{first}', '-x']" in said


LARGE = """
import copy, torch, torch.distributed as dist
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))
average, before = copy.deepcopy(model), type(model[0].weight).__name__
model[1].register_forward_hook(lambda _, args, output: print("computes in", output.dtype))
dist.init_process_group("gloo")
output = nn.parallel.DistributedDataParallel(model)(torch.ones(300))
print(before, type(average[0].weight).__name__, output.dtype, model[0].weight.to_local().shape[0])
"""


@pytest.mark.parametrize(
    ("options", "computes", "seen"),
    [
        ("", "float32", "DeferredTensor ShardedTensor torch.float32 150"),
        ("--build-whole --shard-group 1", "float32", "Parameter Parameter torch.float32 300"),
        ("--precision bfloat16", "bfloat16", "DeferredTensor ShardedTensor torch.float32 150"),
    ],
)
def test_its_options(options, computes, seen, tmp_path):
    (script := tmp_path / "train.py").write_text(LARGE)
    for said in scripts.finish(scripts.start(2, *RUN, *options.split(), script)):
        assert f"computes in torch.{computes}" in said and seen in said


@pytest.mark.parametrize("command", ["tools/main.py", "-m tools.main", "-m tools", "tools"])
def test_a_script_sees_what_python_shows_it(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools").mkdir()
    for name in ("main", "__main__"):
        (tmp_path / "tools" / f"{name}.py").write_text(
            "import os, sys\n"
            "if __package__: from . import sibling\n"
            "print(__name__, *map(os.path.relpath, (__file__, sys.argv[0], sys.path[0])))"
        )
    (tmp_path / "tools" / "sibling.py").touch()
    (got,) = scripts.finish([scripts.Process(*RUN, *command.split())])
    want = subprocess.run(
        [sys.executable, *command.split()], capture_output=True, text=True, timeout=60
    )
    assert want.stdout.startswith("__main__") and want.stdout in got


OWN_RANKS = """
import os, subprocess, sys, torch, torch.distributed as dist
def train(rank):
    dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300))
    print(f"rank {rank} has {model.module.weight.to_local().shape[0]}")
if __name__ == "__main__":
    how = sys.argv[1]
    if how == "spawn":
        torch.multiprocessing.spawn(train, nprocs=2)
    elif how == "lightning":
        import lightning
        from lightning.pytorch.demos.boring_classes import BoringModel
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        quiet |= dict(accelerator="cpu")
        trainer = lightning.Trainer(devices=2, strategy="ddp", max_steps=2, **quiet)
        trainer.fit(model := BoringModel())
        print(f"rank {trainer.global_rank} has {150 * model.layer.weight.to_local().shape[0]}")
    else:
        if how == "by hand":
            subprocess.Popen([sys.executable, __file__, "child"])
        train(int(how == "child"))
"""


@pytest.mark.parametrize("how", ["spawn", "lightning"])
def test_ranks_that_the_script_starts_are_sharded(how, tmp_path):
    (script := tmp_path / "train.py").write_text(OWN_RANKS)
    # In a new interpreter, where Lightning has not been imported with torch's class.
    line, variables = [sys.executable, *RUN, script, how], os.environ | scripts.address()
    said = subprocess.check_output(
        line, stderr=subprocess.STDOUT, env=variables, text=True, timeout=200
    )
    assert sorted(re.findall(r"rank (\d) has 150", said)) == ["0", "1"]
    assert "shardtensor: warning" not in said


def test_ranks_that_cannot_be_reached_are_named_at_once(tmp_path):
    (script := tmp_path / "train.py").write_text(OWN_RANKS)
    process = scripts.Process(*RUN, script, "by hand", variables=scripts.address())
    assert "train.py has started ranks itself" in scripts.finish([process], code=1)[0]
