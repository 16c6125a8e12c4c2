"""Any ranks may read while the others do something else, and see what they would under DDP."""

import copy
import os
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
from loops import mean_square, output_sum
from ranks import on_accelerators, on_every_device, on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_same_bits,
    assert_same_state,
    backward_twins,
    batch,
    both_ways,
    build_twins,
    meetings,
    mlp,
    reloaded,
    twins,
    wrapped_twins,
)

import scripts
import shardtensor
from shardtensor.comm.channel import channel_of


def evaluate(model, _):
    with torch.no_grad():
        return model(batch(5))


READS = {
    "sum": lambda m, _: m[0].weight.sum(),
    "row": lambda m, _: m[0].weight[-1].tolist(),
    "norms": lambda m, _: nn.utils.get_total_norm([p.grad for p in m.parameters()]),
    "temporary": lambda m, _: (m[2].weight.grad.pow(2) + m[2].weight * 3).abs_().cpu().tolist(),
    "state": lambda m, optimizer: reloaded([m.state_dict(), optimizer.state_dict()["state"]]),
    "copy": lambda m, _: evaluate(copy.deepcopy(m), None),
    "forward": evaluate,
}


@pytest.mark.parametrize("others", ["train on", "wait in a barrier"])
@both_ways
@on_every_device(3)
def test_some_ranks_read_what_ddp_would_give(wrapped, others):
    model, dense = twins(wrapped)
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
        backward_twins(model, dense, mean_square)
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
def test_a_write_on_another_rank_alone_is_not_seen():
    model, dense = build_twins(mlp)
    if dist.get_rank() == 1:
        model[0].weight.data.mul_(2)
        dense[0].weight.data.mul_(2)
    dist.barrier()
    assert model[0].weight.tolist() == dense[0].weight.tolist()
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
    model, dense = wrapped_twins()
    kept = []
    for twin in (model, dense):
        if dist.get_rank() == 0:
            clones = {name: value.clone() for name, value in twin.state_dict().items()}
            kept.append((copy.deepcopy(twin), clones))
        twin(batch(0)).sum().backward()
        torch.optim.SGD(twin.parameters(), 1).step()
    if kept:
        torch.testing.assert_close(
            *([evaluate(twin, None), reloaded(state)] for twin, state in kept)
        )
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
def test_a_rank_keeps_its_part_of_a_dropped_tensor_until_all_have_dropped_it():
    model, dense = build_twins(mlp)
    kept = model[0].weight.detach().clone()
    memory = weakref.ref(kept.to_local().untyped_storage())
    kept = kept if dist.get_rank() == 0 else None
    for _ in range(3):
        model(batch(0)).sum().backward()
        torch.optim.SGD(model.parameters(), 1).step()
    assert memory() is not None
    assert kept is None or kept.tolist() == dense[0].weight.tolist()
    del kept
    before = meetings()
    model(batch(0))
    assert memory() is None and meetings() - before == len(list(model.parameters()))


@on_ranks(2)
def test_a_thread_saves_a_copy_while_the_ranks_train_on():
    model, dense = wrapped_twins()
    jobs, optimizers = [], [torch.optim.SGD(twin.parameters(), 0.01) for twin in (model, dense)]
    with ThreadPoolExecutor() as pool:
        for _ in range(6):
            for twin, optimizer in zip((model, dense), optimizers, strict=True):
                if dist.get_rank() == 0:
                    state = {name: value.clone() for name, value in twin.state_dict().items()}
                    jobs.append(pool.submit(reloaded, state))
                    jobs.append(pool.submit(evaluate, copy.deepcopy(twin), None))
                twin(batch(0)).sum().backward()
                optimizer.step()
    results = [job.result() for job in jobs]
    torch.testing.assert_close([results[::4], results[1::4]], [results[2::4], results[3::4]])
    build_twins(mlp)


@on_ranks(2)
def test_all_ranks_copy_a_model_that_one_has_copied_before():
    model, dense = wrapped_twins()
    if dist.get_rank() == 0:
        copy.deepcopy(model)
    backward_twins(model, dense, output_sum)
    model, dense = copy.deepcopy(model), copy.deepcopy(dense)
    backward_twins(model, dense, output_sum)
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


def overwrite_by_loading(weight, value, folder):
    holder = nn.ParameterList([weight])
    shardtensor.load(holder, folder / str(value))


def overwrite_one_value(weight, value, _):
    values = torch.zeros(weight.shape)
    values[1500, 7] = value
    weight.data.copy_(values)


OVERWRITES = {
    "checkpoint": overwrite_by_loading,
    "one value of a large operand": overwrite_one_value,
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
        assert dist.get_rank() or reloaded(copied).max() == 1
    dist.barrier()


@on_every_device(3)
def test_reductions_have_the_same_bits_alone_and_together():
    torch.manual_seed(0)
    tensor = shardtensor.shard(torch.randn(301, 77))

    def reduce():
        norms = torch._foreach_norm([tensor, tensor * 3])
        return [t.tolist() for t in (tensor.sum(), tensor.std(), tensor[5:].mean(0), *norms)]

    together = reduce()
    with shardtensor.on_gather("raise"):  # whether the others come is a matter of time
        assert dist.get_rank() or tensor.sum().item() == together[0]
    assert dist.get_rank() or reduce() == together
    dist.barrier()


@on_ranks(2)
def test_tensors_with_one_origin_are_not_taken_for_each_other():
    model, _ = build_twins(mlp)
    model(batch(0)).sum().backward()
    (optimizer := torch.optim.Adam(model.parameters())).step()
    moments = [optimizer.state[model[0].weight][key] for key in ("exp_avg", "exp_avg_sq")]
    want = [moment.sum().item() for moment in moments]
    assert moments[dist.get_rank()].sum().item() == want[dist.get_rank()]
    dist.barrier()


@on_ranks(2)
def test_a_parametrized_weight_is_read_on_one_rank():
    model, dense = build_twins(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 7)))
    shardtensor.wrap(model)
    if dist.get_rank() == 0:
        assert_close(model.weight, dense.weight)
    dist.barrier()


@on_ranks(2)
def test_saving_an_average_through_pointers_leaves_it_sharded():
    model, dense = build_twins(mlp)
    average = {"weight": model[0].weight.detach().clone()}
    if dist.get_rank() == 0:
        memory = weakref.ref(average["weight"].untyped_storage())
        got = safetensors.torch.load(safetensors.torch.save(average))
        assert_same_bits(got["weight"], dense[0].weight)
    model(batch(0)).sum().backward()
    torch.optim.SGD(model.parameters(), 1).step()
    assert average["weight"]._store.private is None and (dist.get_rank() or memory() is None)


@on_ranks(2)
def test_a_save_asks_nothing_of_the_store_once_it_is_connected():
    model, dense = build_twins(mlp)
    server = channel_of(range(2)).server
    for is_counted in (False, True):
        with mock.patch.object(server.client, "_store", wraps=server.store) as store:
            if dist.get_rank() == 0:
                halves = {name: value.half() for name, value in model.state_dict().items()}
                torch.testing.assert_close(
                    reloaded(halves), copy.deepcopy(dense).half().state_dict()
                )
            dist.barrier()
        assert not (is_counted and store.method_calls)


def read_from_a_rank_that_has_died():
    model, _ = build_twins(mlp)
    for weight in model[0].parameters() if dist.get_rank() == 0 else ():
        weight.sum()
    dist.barrier()
    if dist.get_rank() == 2:
        os._exit(1)
    start = time.monotonic()
    with pytest.raises(shardtensor.RankLostError):
        time.sleep(2 * dist.get_rank())
        model[2].weight.tolist()
    assert time.monotonic() - start < 15


def test_a_reader_notices_within_seconds_that_a_rank_has_died():
    assert [status for status, _ in ranks.run_doomed(3, read_from_a_rank_that_has_died)] == [
        *("ok", "ok", "died")
    ]


@on_accelerators(2)
def test_the_server_computes_and_reads_beside_the_scripts_collective(device):
    if device != "sim":
        pytest.skip("needs the simulated device's stand-in for a collective that waits")
    model, dense = build_twins(mlp, device=device)
    averages = [[weight.detach() * 0.5 for weight in twin.parameters()] for twin in (model, dense)]
    contexts = torch.sim.contexts_on_first_device()
    if dist.get_rank() == 0:
        torch.testing.assert_close(*map(reloaded, averages))
    torch.sim.queue_collective().join()
    assert torch.sim.contexts_on_first_device() == contexts
    assert all(average._store.private is None for average in averages[0])


@on_ranks(2)
def test_a_thread_saves_the_live_weights_while_the_ranks_train_on():
    model, _ = build_twins(mlp)
    optimizer = torch.optim.SGD(shardtensor.wrap(model).parameters(), 1e-6)
    with ThreadPoolExecutor(1) as pool:
        state, before = model.state_dict(), shardtensor.full_state_dict(model)
        jobs = [pool.submit(reloaded, state) for _ in range(30 * (dist.get_rank() == 0))]
        model(batch(0)).sum().backward()
        for _ in range(100):
            optimizer.step()
    for job in jobs:
        torch.testing.assert_close(job.result(), before, atol=0.01, rtol=0)
    dist.barrier()


@on_ranks(2)
def test_a_hook_on_the_model_inside_the_ddp_class_logs_on_one_rank():
    model, dense = build_twins(mlp)
    net, seen = shardtensor.DistributedDataParallel(model), []
    if dist.get_rank() == 0:
        model.register_forward_hook(lambda m, *_: seen.append(m[0].weight.data.abs().max()))
    net(batch(0)).sum().backward()
    assert seen == [dense[0].weight.abs().max()][dist.get_rank() :]


def connect_with_other_default_dtypes():
    tensor = shardtensor.shard(torch.arange(4.0))
    if dist.get_rank() == 0:
        torch.set_default_dtype(torch.bfloat16)  # as a loader does for a while
        assert tensor.tolist() == [0, 1, 2, 3]
    dist.barrier()


def test_a_reader_connects_whatever_its_default_dtype_is():
    ranks.run_afresh(2, connect_with_other_default_dtypes)
