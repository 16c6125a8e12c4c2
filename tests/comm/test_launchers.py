"""Jobs start under any launcher, also after a restart."""

import os
import re
import signal
import threading
import time

import pytest
import torch.distributed as dist

import scripts
from shardtensor import RankTimeoutError, UsageError
from shardtensor.comm import handshake, launchers

TRAINS = """
import os, sys, torch, torch.distributed as dist, shardtensor
with shardtensor.init(device=sys.argv[1]):
    model = torch.nn.Linear(4, 4)
x = torch.full((4,), 1.0 + dist.get_rank(), device=model.weight.device)
shardtensor.wrap(model)(x).sum().backward()
print("mean", model.weight.grad.mean().item(), "on", model.weight.device, os.environ["RANK"])
"""
VARIABLES = {
    "srun": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
}


@pytest.mark.parametrize("launcher", VARIABLES)
def test_ranks_join_and_take_their_own_devices(launcher, tmp_path):
    (script := tmp_path / "job.py").write_text(TRAINS)
    shared, processes = scripts.address(), []
    for rank in range(2):
        own = dict(zip(VARIABLES[launcher], map(str, (rank, 2, 3 + rank)), strict=True))
        processes.append(scripts.Process(script, "sim", variables=shared | own, device="sim"))
    assert scripts.finish(processes) == [f"mean 1.5 on sim:{3 + r} {r}\n" for r in range(2)]


def place(monkeypatch, variables):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    return launchers.rank_and_size()


ADDRESS = "MASTER_ADDR=host MASTER_PORT=1"
MPIRUN = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("RANK=-1 LOCAL_RANK=-1", (0, 1)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1)),  # a batch script without srun
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 RANK=0 WORLD_SIZE=1", (0, 1)),
        (f"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16 {ADDRESS}", (9, 16)),
        (f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2 RANK=3 WORLD_SIZE=6 {ADDRESS}", (3, 6)),  # 4 + 2
        (f"SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 WORLD_SIZE=4 {ADDRESS}", (3, 4)),
        (f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=5 PMI_SIZE=8 {ADDRESS}", (5, 8)),
        (f"{MPIRUN} RANK=3 WORLD_SIZE=8 {ADDRESS}", (3, 8)),  # a wrapper has copied them
        (f"{MPIRUN} RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=sweep", (0, 1)),
    ],
)
def test_the_innermost_launcher_counts(variables, expected, monkeypatch):
    assert place(monkeypatch, variables) == expected


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "MASTER_ADDR.*init_process_group"),
        (f"WORLD_SIZE=2 LOCAL_RANK=0 {ADDRESS}", "WORLD_SIZE=2.*configure_model"),
        (f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 WORLD_SIZE=8 {ADDRESS}", "Set RANK"),
        (f"SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 WORLD_SIZE=1 {ADDRESS}", "Set RANK"),
        (f"PMIX_RANK=1 {ADDRESS}", "PMIX_RANK=1.*Set RANK"),
        (f"RANK=2 WORLD_SIZE=2 {ADDRESS}", "RANK=2, WORLD_SIZE=2"),
        (f"{MPIRUN} RANK=0 WORLD_SIZE=1 {ADDRESS}", "Two launchers.*RANK=0.*OMPI.*unset"),  # a pod
        (f"{MPIRUN} RANK=1 WORLD_SIZE=2 {ADDRESS}", "Two launchers"),
        ("PMI_RANK=0 PMI_SIZE=8 RANK=0 WORLD_SIZE=1", "Two launchers"),
        (f"SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 RANK=0 WORLD_SIZE=4 {ADDRESS}", "Two launchers"),
        ("RANK=first", "whole number"),
    ],
)
def test_one_of_several_that_cannot_join_says_what_to_set(variables, remedy, monkeypatch):
    with pytest.raises(UsageError, match=remedy):
        place(monkeypatch, variables)


BUILDS_EARLY = """
import lightning, torch, shardtensor
from lightning.pytorch.plugins.environments import LightningEnvironment

class Launched(LightningEnvironment):
    creates_processes_externally = True  # so that this is the parent alone

module = lightning.LightningModule()
module.training_step = module.configure_optimizers = lambda *_: None
with shardtensor.init():
    module.body = torch.nn.Linear(4, 4)
strategy = shardtensor.lightning.ShardTensorStrategy(cluster_environment=Launched())
lightning.Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False).fit(module, [1])
"""


def test_lightnings_first_process_does_not_train_in_the_world_that_it_had_alone(tmp_path):
    (script := tmp_path / "job.py").write_text(BUILDS_EARLY)
    (output,) = scripts.finish([scripts.Process(script)], code=1)
    assert re.search("UsageError: The Trainer has 2 ranks.*configure_model", output), output


def test_a_process_that_starts_others_after_init_does_not_train_alone(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import os, torch, shardtensor\n"
        "with shardtensor.init(): model = torch.nn.Linear(4, 4)\n"
        "os.environ['WORLD_SIZE'] = '2'  # as Lightning's launcher does, for any strategy\n"
        "model(torch.ones(4)).sum().backward()"
    )
    (output,) = scripts.finish([scripts.Process(script)], code=1)
    assert re.search("UsageError: .*would train alone.*configure_model", output), output


def test_a_rank_whose_peers_never_start_gives_up_at_the_timeout(tmp_path):
    (script := tmp_path / "job.py").write_text(TRAINS)
    variables = {**scripts.address(), "RANK": "0", "WORLD_SIZE": "2", "SHARDTENSOR_TIMEOUT": "0.5"}
    (output,) = scripts.finish([scripts.Process(script, "cpu", variables=variables)], code=1)
    assert re.search("(?s)RankLostError: Rank 0 cannot join.*MASTER_ADDR", output), output


def shake_hands(store, indices, size, seconds):
    tokens = {}

    def shake(index):
        time.sleep(0.01 * (index % 3))
        try:
            tokens[index] = handshake.fresh_token(store, "test", index, size, seconds)
        except RankTimeoutError:
            tokens[index] = None

    threads = [threading.Thread(target=shake, args=(index,)) for index in indices]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    return list(tokens.values())


def test_a_token_is_new_whatever_an_earlier_attempt_has_left_in_the_store():
    store, seen = dist.HashStore(), set()
    for survivors in ([], [0], [1, 2, 5], [0, 1, 4, 5]):
        seen |= set(shake_hands(store, survivors, 6, 0.1))
        (token,) = set(shake_hands(store, range(6), 6, 60))
        assert token is not None and token not in seen
        seen.add(token)


RESUMES = """
import os, pathlib, sys, time, torch, torch.distributed as dist, shardtensor

folder = pathlib.Path(sys.argv[1])
torch.manual_seed(0)
dense = torch.nn.Linear(4, 4)
torch.manual_seed(0)
with shardtensor.init():
    model = shardtensor.wrap(torch.nn.Linear(4, 4))
optimizer, first = torch.optim.SGD(model.parameters(), 0.1, 0.9), 0
if (folder / "saved").exists():
    first = shardtensor.load(model, folder / "saved", optimizer=optimizer)
model((1.0 + dist.get_rank()) * torch.ones(4)).square().sum().backward()
optimizer.step()
shardtensor.save(model, folder / "saved", optimizer=optimizer, extra=first + 1)

optimizer = torch.optim.SGD(dense.parameters(), 0.1, 0.9)
for _ in range(first + 1):
    optimizer.zero_grad()
    (dense(torch.tensor([[1.0], [2.0]]).expand(2, 4)).square().sum() / 2).backward()
    optimizer.step()
torch.testing.assert_close(model.weight.full_tensor(), dense.weight)
dist.barrier()
restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
(folder / f"step{first}.rank{dist.get_rank()}.{os.getpid()}.{restarts}").touch()
while first < 2:  # until this rank is killed, or finds that the other has been
    time.sleep(0.05)
    model.bias.full_tensor()
"""


def test_two_torchrun_agents_resume_after_losing_a_worker_and_then_a_host(tmp_path):
    (script := tmp_path / "job.py").write_text(RESUMES)
    port, agents = scripts.free_port(), []

    def start_agent(node):
        line = ["--nnodes=2", f"--node-rank={node}", "--max-restarts=9", "--monitor-interval=0.05"]
        line += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        agents.append(
            scripts.torchrun(*line, "--run-path", "--start-method=fork", script, tmp_path)
        )

    def workers_after(step):
        deadline = time.monotonic() + 90
        while len(marks := sorted(tmp_path.glob(f"step{step}.*"))) < 2:
            assert time.monotonic() < deadline, "".join(agent.output for agent in agents)
            time.sleep(0.05)
        return [tuple(map(int, mark.name.split(".")[2:])) for mark in marks]

    try:
        start_agent(0), start_agent(1)
        os.kill(workers_after(0)[1][0], signal.SIGKILL)
        workers_after(1)
        agents.pop().kill()
        start_agent(1)
        assert [restarts for _, restarts in workers_after(2)] == [2, 0]
        scripts.finish(agents)
    finally:
        for agent in agents:
            agent.kill()
