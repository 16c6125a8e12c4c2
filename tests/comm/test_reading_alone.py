"""Any ranks may read while the others do something else, and see what they would under DDP."""

import copy
import gc
import io
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
from ranks import on_every_device, on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_same_bits,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    meetings,
    mlp,
)

import scripts
import shardtensor
from shardtensor.comm.deputy import Deputy
from shardtensor.tensor import digest


def saved(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), "cpu")


def evaluate(model, _):
    with torch.no_grad():
        return model(batch(5))


READS = {
    "sum": lambda m, _: m[0].weight.sum(),
    "row": lambda m, _: m[0].weight[-1].tolist(),
    "norms": lambda m, _: nn.utils.get_total_norm([p.grad for p in m.parameters()]),
    "temporary": lambda m, _: (m[2].weight.grad.pow(2) + m[2].weight * 3).abs_().cpu().tolist(),
    "state": lambda m, optimizer: saved([m.state_dict(), optimizer.state_dict()["state"]]),
    "copy": lambda m, _: evaluate(copy.deepcopy(m), None),
    "forward": evaluate,
}


@pytest.mark.parametrize("others", ["train on", "wait in a barrier"])
@pytest.mark.parametrize("wrapped", [False, True])
@on_every_device(3)
def test_some_ranks_read_what_ddp_would_give(wrapped, others):
    model, dense = build_twins(mlp)
    model = shardtensor.wrap(model) if wrapped else model
    optimizers = [
        torch.optim.Adam(twin.parameters(), eps=0.01, fused=True) for twin in (model, dense)
    ]

    def read(readers):
        for name, look in READS.items() if dist.get_rank() in readers else ():
            got, want = look(model, optimizers[0]), look(dense, optimizers[1])
            torch.testing.assert_close(got, want, msg=lambda text, n=name: f"{n}: {text}")
        if others == "wait in a barrier" and len(readers) == 1:
            dist.barrier()

    for readers in ([0], [1, 2]):
        backward_twins(model, dense, lambda m, rank: m(batch(rank)).square().mean())
        read(readers)
        for optimizer in optimizers:
            optimizer.step()
        read(readers[:1] if others == "train on" else [1, 2])  # the others drop their gradients
        for optimizer in optimizers:
            optimizer.zero_grad()
    dist.barrier()
    assert_same_state(model, dense, assert_close)


@on_ranks(2)
def test_a_lone_read_can_be_seen_and_forbidden_and_leaves_no_trace():
    model, dense = build_twins(mlp)
    before = meetings()
    if dist.get_rank() == 0:
        with shardtensor.on_gather("raise"), pytest.raises(shardtensor.GatherError):
            model[0].weight.tolist()
        with shardtensor.trace() as record:
            assert model[0].weight.tolist() == dense[0].weight.tolist()
        assert [(event.kind, event.name) for event in record.events] == [("gather", "0.weight")]
    assert meetings() == before
    assert_same_state(*build_twins(mlp))


@on_ranks(2)
def test_values_that_are_gone_raise_and_name_the_write():
    model, _ = build_twins(mlp)
    if dist.get_rank() == 1:
        model[0].weight.data.mul_(2)
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(shardtensor.DivergenceError, match=r"(?s)0\.weight.*gone.*mul_\(2\)"):
            model[0].weight.tolist()
    build_twins(mlp)


@on_ranks(2)
def test_tensors_with_one_history_are_told_apart():
    model, _ = build_twins(mlp)
    moments = [torch.zeros_like(model[0].bias.data) for _ in range(2)]
    for value, moment in enumerate(moments):
        moment.to_local().fill_(value)  # as a checkpoint's reader does
    dist.barrier()
    if dist.get_rank() == 0:
        assert [moment.tolist() for moment in moments] == [[0] * 7, [1] * 7]
    build_twins(mlp)


@on_ranks(2)
def test_a_reader_waits_for_a_rank_that_is_behind_and_keeps_values_for_it():
    model, dense = build_twins(mlp)
    for twin in (model, dense):
        time.sleep(2.5 * (twin is model and dist.get_rank()))
        for weight in (twin[0].weight.data, twin[2].weight.data, twin[0].weight.data):
            weight.div_(weight.abs().max().item() + 1)
    assert_same_state(model, dense)


@on_ranks(2)
def test_a_slow_rank_still_gets_the_first_ranks_buffers():
    model, _ = build_twins(lambda: nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)))
    shardtensor.wrap(model)(batch(dist.get_rank())).sum().backward()
    first = model[1].running_mean.clone()
    dist.broadcast(first, 0)
    time.sleep(1.5 * dist.get_rank())
    evaluate(model.eval(), None)
    assert_same_bits(model[1].running_mean, first)
    model[1].running_mean.zero_()  # which the slow rank must not see
    build_twins(mlp)


@on_ranks(2)
def test_a_copy_that_one_rank_keeps_outlasts_a_step():
    model, dense = build_twins(mlp)
    shardtensor.wrap(model)
    kept = []
    for twin in (model, dense):
        if dist.get_rank() == 0:
            clones = {name: value.clone() for name, value in twin.state_dict().items()}
            kept.append((copy.deepcopy(twin), clones))
        twin(batch(0)).sum().backward()
        torch.optim.SGD(twin.parameters(), 1).step()
    if kept:
        torch.testing.assert_close(*([evaluate(twin, None), saved(state)] for twin, state in kept))
    dist.barrier()
    assert_same_state(model, dense)


@on_ranks(2)
def test_safetensors_saves_on_one_rank():
    model, dense = build_twins(mlp)
    for dtype in (torch.float32, torch.float16) if dist.get_rank() == 0 else ():
        got, want = ({k: v.to(dtype) for k, v in m.state_dict().items()} for m in (model, dense))
        for entry in got.values():
            entry.untyped_storage()  # as `save_file` does, to find ties
        torch.testing.assert_close(safetensors.torch.load(safetensors.torch.save(got)), want)
    with pytest.raises(shardtensor.UnsupportedError, match="full_tensor"):
        model[0].weight.data.untyped_storage()
    build_twins(mlp)


ENDS = """
import sys, time, torch, torch.distributed as dist, shardtensor
dist.init_process_group("gloo")
weight = shardtensor.shard(torch.arange(4.0))
rank = dist.get_rank()
dist.destroy_process_group()
if rank == 0:
    time.sleep(2)
    print(weight.tolist())
"""


def test_ranks_that_have_ended_stay_for_a_reader(tmp_path):
    (script := tmp_path / "job.py").write_text(ENDS)
    assert "[0.0, 1.0, 2.0, 3.0]" in scripts.finish(scripts.start(2, script))[0]


@on_ranks(2)
def test_a_step_does_not_mind_a_copy_whose_source_the_others_have_dropped():
    (model, _), (dropped, _) = build_twins(mlp), build_twins(mlp)
    kept = copy.deepcopy(dropped) if dist.get_rank() == 0 else None
    dropped = dropped if kept else None
    gc.collect()
    model(batch(0)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    if kept:
        with pytest.raises(shardtensor.DivergenceError, match="dropped"):
            kept[0].weight.tolist()
    build_twins(mlp)


@on_ranks(2)
def test_a_thread_saves_a_copy_while_the_ranks_train_on():
    model, dense = build_twins(mlp)
    shardtensor.wrap(model)
    jobs, optimizers = [], [torch.optim.SGD(twin.parameters(), 0.01) for twin in (model, dense)]
    with ThreadPoolExecutor() as pool:
        for _ in range(6):
            for twin, optimizer in zip((model, dense), optimizers, strict=True):
                if dist.get_rank() == 0:
                    state = {name: value.clone() for name, value in twin.state_dict().items()}
                    jobs.append(pool.submit(saved, state))
                    jobs.append(pool.submit(evaluate, copy.deepcopy(twin), None))
                twin(batch(0)).sum().backward()
                optimizer.step()
    results = [job.result() for job in jobs]
    torch.testing.assert_close([results[::4], results[1::4]], [results[2::4], results[3::4]])
    build_twins(mlp)


@on_ranks(2)
def test_all_ranks_copy_a_model_that_one_has_copied_before():
    model, dense = build_twins(mlp)
    shardtensor.wrap(model)
    if dist.get_rank() == 0:
        copy.deepcopy(model)
    backward_twins(model, dense, lambda m, rank: m(batch(rank)).sum())
    model, dense = copy.deepcopy(model), copy.deepcopy(dense)
    backward_twins(model, dense, lambda m, rank: m(batch(rank)).sum())
    assert_close(model[0].weight.grad, dense[0].weight.grad)


@on_ranks(2)
def test_all_ranks_load_a_copy_that_one_has_kept_and_sent():
    model, dense = build_twins(mlp)
    best = [copy.deepcopy(model.state_dict()) if dist.get_rank() == 0 else None]
    model(batch(0)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    dist.broadcast_object_list(best)
    model.load_state_dict(best[0])
    assert_same_state(model, dense)


def test_ranks_stay_for_a_thread_that_outlasts_the_script(tmp_path):
    late = "__import__('threading').Timer(1, lambda: print(weight.tolist())).start()"
    script = ENDS.replace("time.sleep(2)", late).replace("    print(weight.tolist())\n", "")
    world = {**os.environ, **scripts.address(), "WORLD_SIZE": "2"}
    with subprocess.Popen([sys.executable, "-c", script], env={**world, "RANK": "1"}):
        first = [sys.executable, "-c", script]
        said = subprocess.check_output(first, env={**world, "RANK": "0"}, timeout=120)
    assert b"[0.0, 1.0, 2.0, 3.0]" in said


def read_in_an_awkward_order():
    """Rank 1 first receives while its deputy waits to send to rank 2, which waits for rank 0's."""
    os.environ["SHARDTENSOR_TIMEOUT"] = "20"
    model, dense = build_twins(lambda: nn.Linear(6, 2))  # rank 2 has no row
    post, asking = Deputy._post, dist.new_group([1, 2])

    def slowly(deputy, peer, request):
        if (dist.get_rank(), peer) == (2, 0):
            dist.barrier(asking)
        post(deputy, peer, request)
        if (dist.get_rank(), peer) == (1, 0):
            dist.barrier(asking)
            time.sleep(1)

    if dist.get_rank():
        with mock.patch.object(Deputy, "_post", slowly):
            assert model.weight.tolist() == dense.weight.tolist()
    dist.barrier()


def test_ranks_that_read_from_each_other_at_once_do_not_block_each_other():
    ranks.run_afresh(3, read_in_an_awkward_order)


def overwrite_by_loading(weight, value, folder):
    holder = nn.ParameterList([weight])
    shardtensor.load(holder, folder / str(value))


def overwrite_one_value(weight, value, _):
    values = torch.zeros(weight.shape)
    values[1500, 7] = value
    assert digest.of_values(values) == digest.of_values(torch.zeros(weight.shape))
    weight.data.copy_(values)


OVERWRITES = {
    "checkpoint": overwrite_by_loading,
    "a value that the digest's sample misses": overwrite_one_value,
    "a new local view": lambda weight, value, _: weight.data.to_local().fill_(value),
    "an old local view": lambda weight, value, _: weight.kept.fill_(value),
}


@pytest.mark.parametrize("way", OVERWRITES)
@on_ranks(2)
def test_a_copy_keeps_its_values_when_the_original_gets_others_with_one_digest(way, tmp_path):
    weight = shardtensor.shard(nn.Parameter(torch.zeros(2100, 512)))
    for value in (3, 1) if way == "checkpoint" else ():
        weight.data.fill_(value)
        shardtensor.save(nn.ParameterList([weight]), tmp_path / str(value))
    weight.kept = weight.data.to_local() if "old" in way else None
    OVERWRITES[way](weight, 1, tmp_path)
    copied = weight.detach().clone()
    OVERWRITES[way](weight, 3, tmp_path)
    with shardtensor.on_gather("allow"):
        assert dist.get_rank() or saved(copied).max() == 1
    dist.barrier()


@on_ranks(2)
def test_a_reader_is_not_served_a_later_write_that_looks_alike():
    weight = shardtensor.shard(nn.Parameter(torch.zeros(2100, 512)))
    for value in (1, 3)[: 1 + dist.get_rank()]:
        overwrite_one_value(weight, value, None)
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(shardtensor.DivergenceError, match="written to it since"):
            weight.full_tensor()
    dist.barrier()
