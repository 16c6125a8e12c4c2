"""A signal's handler may save on one rank, wherever it finds the others."""

import signal

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from twins import assert_same_gradients, backward_twins, batch, build_twins, mlp

import scripts
import shardtensor

JOB = """
import signal, sys, torch, torch.distributed as dist, shardtensor
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(3)))
want = {name: value.clone() for name, value in model.state_dict().items()}
net, optimizer = shardtensor.DistributedDataParallel(model), torch.optim.Adam(model.parameters(), 0)

def preempted(*_):
    if dist.get_rank() == 0:
        state = {name: value.double().float() for name, value in model.state_dict().items()}
        torch.save([state, optimizer.state_dict()], sys.argv[1])
        torch.testing.assert_close(torch.load(sys.argv[1])[0], want)
        print("saved")
    sys.exit(0)

def step():
    net(torch.ones(4)).sum().backward()
    optimizer.step()

def interrupt(*_):
    signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGTERM, preempted)
step()
"""
PLACES = {
    "forward": "model[1][0].register_forward_hook(interrupt)",
    "backward": "model[1][0].weight.register_hook(interrupt)",
    "a step": "torch.Tensor.sqrt = interrupt",
    "a meeting": (
        "import threading, time, os\n"
        "threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGTERM)).start()\n"
        "time.sleep(60 * dist.get_rank())"
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_handler_saves_on_one_rank_while_the_others_exit(place, tmp_path):
    (script := tmp_path / "job.py").write_text(f"{JOB}{PLACES[place]}\nstep()\nsys.exit(1)")
    assert "saved" in scripts.finish(scripts.start(2, script, tmp_path / "last.pt"))[0]


@on_ranks(2)
def test_a_save_that_needs_all_ranks_is_refused_in_a_handler_but_not_in_its_function(tmp_path):
    model, _ = build_twins(mlp)

    def save(*_):
        shardtensor.save(model, tmp_path)

    before = signal.signal(signal.SIGUSR1, save)
    try:
        with pytest.raises(shardtensor.UnsupportedError, match="set a flag"):
            signal.raise_signal(signal.SIGUSR1)
        save()
    finally:
        signal.signal(signal.SIGUSR1, before)


@on_ranks(2)
def test_a_save_that_is_refused_in_one_ranks_backward_leaves_that_as_it_was(tmp_path):
    model, dense = build_twins(mlp)
    shardtensor.wrap(model, units=[torch.nn.Linear])

    def save(*_):
        with pytest.raises(shardtensor.UnsupportedError, match="set a flag"):
            shardtensor.save(model, tmp_path)

    def loss(twin, rank):
        (hidden := twin[0](batch(rank))).register_hook(interrupt if twin is model else torch.clone)
        return twin[1:](hidden).sum()

    def interrupt(_):
        if dist.get_rank() == 0:
            with shardtensor.trace() as record:
                signal.raise_signal(signal.SIGUSR1)
            assert not record.events

    before = signal.signal(signal.SIGUSR1, save)
    try:
        backward_twins(model, dense, loss)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert_same_gradients(model, dense)


@pytest.mark.parametrize("block", ["except KeyboardInterrupt", "finally"])
@pytest.mark.parametrize("place", ["forward", "backward", "a step"])
def test_one_rank_saves_after_ctrl_c_has_stopped_each_somewhere_else(place, block, tmp_path):
    (script := tmp_path / "job.py").write_text(f"""{JOB}
import itertools
calls, sqrt = itertools.count(), torch.Tensor.sqrt
def interrupt(value, *_):
    if {place != "a step"} or next(calls) == 1 + 2 * dist.get_rank():
        raise KeyboardInterrupt
    return sqrt(value)
{PLACES[place]}
try:
    step()
{block}:
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], sys.argv[1])
        torch.testing.assert_close(torch.load(sys.argv[1])[0], want)
        print("saved", flush=True)
""")
    saver, other = scripts.start(2, script, tmp_path / "last.pt")
    assert None not in (saver.wait(30), other.wait(30)) and "saved" in saver.output, saver.output


def test_a_save_that_cannot_succeed_fails_before_it_empties_the_file(tmp_path):
    ending = "if dist.get_rank(): signal.signal(signal.SIGTERM, signal.SIG_DFL)\n"
    ending += "import time; time.sleep(1 - dist.get_rank()); interrupt()"
    (script := tmp_path / "job.py").write_text(JOB + ending)
    (file := tmp_path / "last.pt").write_text("the last good one")
    saver, _ = scripts.start(2, script, file)
    assert saver.wait(30) == 1 and "cannot make a state dict" in saver.output, saver.output
    assert file.read_text() == "the last good one"
