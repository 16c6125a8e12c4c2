"""A rank ends when its script does, whatever the other ranks are doing."""

import time

import pytest
import ranks
import torch
import torch.distributed as dist
from twins import build_twins, mlp

import scripts
import shardtensor
from shardtensor.comm import leaving

JOB = """
import sys, time, torch, torch.distributed as dist, shardtensor
from shardtensor.comm import leaving
from shardtensor.checkpoint import writer

leaving.GRACE_SECONDS = 0.5
with shardtensor.init(device=sys.argv[1]):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
x = torch.ones(4, device=sys.argv[1])
shardtensor.wrap(model)(x).sum().backward()

def crash(*_):
    if dist.get_rank() == 1:
        raise KeyError("the rank's own error")
    time.sleep(600)

"""
CRASHES = {
    "between steps": "crash()",
    "in forward": "model.register_forward_hook(crash, prepend=True); model(x)",
    "in a unit": "model[0].register_forward_pre_hook(crash); model(x)",
    "in backward": "y = model(x.requires_grad_() * 1); x.register_hook(crash); y.sum().backward()",
    "in gathered()": "with shardtensor.gathered(model): crash()",
    "in a lone save": "with shardtensor.gathered(model, only_rank=0): crash()",
    "beside a slow save": (
        "writer._on_own_memory = lambda box: time.sleep(0.3) or box\n"
        "model.many = torch.nn.ParameterList(shardtensor.shard(x) for _ in range(400))\n"
        "shardtensor.async_save(model, sys.argv[2]); crash()"
    ),
    "and a library exits": (
        "try: crash() if dist.get_rank() else model(x)\n"
        "except KeyError: import traceback; traceback.print_exc(); sys.exit(1)"
    ),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in CRASHES),
        *((name, "sim") for name in ("between steps", "in forward", "and a library exits")),
    ],
)
def test_a_rank_that_crashes_exits_with_its_own_traceback(name, device, tmp_path):
    (script := tmp_path / "job.py").write_text(JOB + CRASHES[name])
    job, patient = (script, device, tmp_path / "saved"), {"SHARDTENSOR_TIMEOUT": "600"}
    sleeper, crasher = scripts.start(2, *job, variables=patient, device=device)
    try:
        assert crasher.wait(30) == 1, crasher.output
        assert 'KeyError: "the rank\'s own error"' in crasher.output
        assert "During handling" not in crasher.output
        assert ("abandons its background save" in crasher.output) == ("slow save" in name)
    finally:
        sleeper.kill()
        crasher.kill()


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("ending", ["dist.destroy_process_group()", ""], ids=["destroy", "leave"])
def test_a_script_exits_cleanly(ending, device, tmp_path):
    (script := tmp_path / "job.py").write_text(JOB + ending)
    for output in scripts.finish(scripts.start(2, script, device, device=device)):
        assert "Traceback" not in output and "terminate" not in output, output


def test_a_script_exits_cleanly_under_torchrun(tmp_path):
    (script := tmp_path / "job.py").write_text(JOB)
    launcher = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    (output,) = scripts.finish([scripts.torchrun(*launcher, script, "cpu")])
    assert "terminate" not in output, output


def test_a_script_that_ends_lets_its_device_deliver_what_is_queued(tmp_path):
    (script := tmp_path / "job.py").write_text(
        JOB + "import threading; torch.sim.set_busy(True)\n"
        "done = lambda: (print('delivered', flush=True), torch.sim.set_busy(False))\n"
        "timer = threading.Timer(2, done); timer.daemon = True; timer.start()"
    )
    assert scripts.finish(scripts.start(1, script, "sim", device="sim")) == ["delivered\n"]


def catch_an_error_that_the_others_never_heard_of():
    leaving.GRACE_SECONDS = 0.2
    model = shardtensor.wrap(build_twins(mlp)[0])
    if dist.get_rank() == 0:
        model.register_forward_hook(lambda *_: dist.barrier(), prepend=True)
        with pytest.raises(shardtensor.RankLostError):
            model(torch.ones(5))
        return
    with pytest.raises(RuntimeError, match="shapes"), pytest.warns(match="left without them"):
        model.register_forward_hook(lambda *_: torch.ones(2) @ torch.ones(3, 3), prepend=True)
        model(torch.ones(5))
    with pytest.raises(shardtensor.RankLostError, match="After an error on rank 1"):
        model(torch.ones(5))
    time.sleep(0.5)
    dist.barrier()


def test_a_rank_that_has_left_the_others_does_not_go_on_out_of_step():
    ranks.run_afresh(2, catch_an_error_that_the_others_never_heard_of)


@pytest.mark.parametrize("ending", ["return 0", "dist.destroy_process_group()"])
def test_ranks_that_have_called_exit_stay_for_a_slow_save(ending, tmp_path):
    main = f"""
def main(model):
    if dist.get_rank() == 0:
        time.sleep(2)
        torch.save(model.half().state_dict(), sys.argv[2])
    {ending}
models = [model]
del model
sys.exit(main(models.pop()))
"""
    (script := tmp_path / "job.py").write_text(JOB + main)
    scripts.finish(scripts.start(3, script, "cpu", tmp_path / "last.pt"))
    assert len(torch.load(tmp_path / "last.pt")) == 4
