"""Process groups, devices and collectives, as far as they can be tried on CPUs."""

import os
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from twins import as_on_gpus, assert_same_bits, assert_same_state, build_twins, mlp, tensor_twins

import shardtensor
from shardtensor import internals, layout
from shardtensor.comm import callsite, channel, groups
from shardtensor.comm.collectives import Plan
from shardtensor.layout import Window
from shardtensor.tensor import rng_sync
from shardtensor.tensor.rules import foreach

CPU = torch.device("cpu")


def gather_and_sum(shapes, like_gpus):
    own, cuts = channel.channel_of(range(dist.get_world_size())), []
    for rows, row, start, step in shapes:
        view = Window.of(torch.empty(rows, row)[start::step])
        cuts.append(layout.compact_cuts(view, layout.chunk_cuts(rows, own.size, row)))
    wholes = [torch.arange(c.numel) + 100.0 * at for at, c in enumerate(cuts)]
    parts = [whole[slice(*c.span(own.index))] for whole, c in zip(wholes, cuts, strict=True)]
    with as_on_gpus(like_gpus):
        plan = Plan(own, cuts, torch.float64, CPU)
        buffer = torch.zeros(plan.numel, dtype=torch.float64)
        plan.gather(buffer, parts, str)()
        sums = plan.parts(plan.sum([w * (own.index + 1) for w in wholes], str)(), torch.float64)
    for whole, part, offset, total in zip(wholes, parts, plan.offsets, sums, strict=True):
        assert buffer[offset : offset + len(whole)].tolist() == whole.tolist()
        assert total.tolist() == (part * sum(range(own.size + 1))).tolist()


shapes = st.tuples(
    st.integers(0, 13), st.sampled_from([1, 3, 20]), st.integers(0, 5), st.integers(1, 3)
)


@pytest.mark.parametrize("like_gpus", [False, True])
@given(shapes=st.lists(shapes, min_size=1, max_size=5))
def test_any_cuts_are_gathered_and_summed(like_gpus, shapes):
    ranks.run(4, gather_and_sum, shapes, like_gpus)


@on_ranks(3)
def test_reads_and_moves_work_on_torchs_collectives():
    with as_on_gpus():
        tensor, dense = tensor_twins(13, 5)
        for read in (lambda t: t.flip(0), lambda t: t[3:, ::2].flip(0), lambda t: t[[1, 7, 8]]):
            assert_same_bits(read(tensor), read(dense))
        assert_same_bits(nn.Parameter(tensor[4::3].clone()), dense[4::3])


def sockets():
    links = (os.path.realpath(entry) for entry in Path("/proc/self/fd").iterdir())
    return sum("socket:" in link for link in links)


def meet_and_count_sockets():
    dist.barrier()
    before = sockets()
    tally = channel.channel_of(range(8)).exchange("x" * 300 * (dist.get_rank() == 5), str)
    assert [len(tally[index]) for index in range(8)] == [0] * 5 + [300, 0, 0]
    return sockets() - before


@pytest.mark.skipif(sys.platform != "linux", reason="counts sockets in /proc")
def test_a_meeting_opens_sockets_to_a_few_ranks_only():
    for status, opened in ranks.run_doomed(8, meet_and_count_sockets):
        assert status == "ok" and opened <= 3 + 1, opened  # and one to listen on


def use_the_users_timeout():
    del os.environ["SHARDTENSOR_TIMEOUT"]
    mesh = dist.new_group([0, 1], timeout=timedelta(seconds=4321))
    numbered = dist.get_pg_count()
    model, _ = build_twins(mlp, mesh=mesh)
    model[0].weight.full_tensor()
    ours = [g for g in dist.distributed_c10d._world.pg_names if g.group_desc == "shardtensor"]
    assert [internals.backend_settings(g, CPU)[0].total_seconds() for g in ours] == [4321] * 2
    assert dist.get_pg_count() == numbered


def test_our_groups_are_torchs_and_have_the_users_timeout():
    assert ranks.run_doomed(2, use_the_users_timeout) == [("ok", None)] * 2


def connect_over_no_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    with pytest.raises(shardtensor.RankLostError, match="GLOO_SOCKET_IFNAME"):
        build_twins(mlp)


def test_a_failure_to_connect_names_the_variable():
    assert ranks.run_doomed(2, connect_over_no_interface) == [("ok", None)] * 2


SCRIPT = """
import sys, torch, shardtensor
with shardtensor.init():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
shardtensor.wrap(model)(torch.ones(4)).sum().backward()
if sys.argv[1] == "destroy":
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("ending", ["destroy", "leave"])
def test_a_script_exits_cleanly(ending, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    line = [sys.executable, "-m", *launcher, "--nproc-per-node=2", tmp_path / "script.py", ending]
    done = subprocess.run(line, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "terminate" not in done.stderr, done.stderr


@pytest.mark.parametrize(("gpus", "backend"), [(0, "gloo"), (1, "gloo"), (2, "cpu:gloo,cuda:nccl")])
def test_a_model_built_on_the_cpu_can_move_to_nccl(gpus, backend, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    assert groups.default_backend(CPU) == backend


@pytest.mark.parametrize(("chosen", "index"), [(None, 3), (0, 0), (5, 5)])
def test_the_gpu_that_the_user_has_chosen_is_kept(chosen, index, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    answers = {"device_count": 8, "is_initialized": chosen is not None, "current_device": chosen}
    for name, answer in {**answers, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert groups.local_device("cuda") == torch.device("cuda", index)


@on_ranks(2)
def test_hosts_with_other_cpu_kernels_do_not_draw_together():
    model, dense = build_twins(mlp)
    with mock.patch.object(rng_sync, "cpu_kernels", lambda: ["AVX2", "AVX512"][dist.get_rank()]):
        for draw in (shardtensor.init()(mlp), model[0].weight.data.normal_):
            with pytest.raises(
                shardtensor.MismatchError, match=r"(?s)AVX2.*AVX512.*CPU_CAPABILITY"
            ):
                draw()
    assert_same_state(model, dense)


@on_ranks(2)
def test_numbers_that_are_left_on_the_device_are_compared_later():
    model, _ = build_twins(mlp)
    with mock.patch.object(foreach, "is_device_number", lambda value: type(value) is torch.Tensor):
        torch._foreach_mul_([model[0].weight.data], torch.tensor(2.0))
        model[0].weight.full_tensor()
        torch._foreach_mul_([model[0].weight.data], torch.tensor(1.0 + dist.get_rank()))
    with pytest.raises(shardtensor.DivergenceError, match=r"(?s)1\.0.*0\.weight.*2\.0"):
        model[0].weight.full_tensor()


@on_ranks(2)
def test_threads_share_a_channel():
    tensor, dense = tensor_twins(40, 3)
    results = []
    threads = [
        threading.Thread(target=lambda: results.extend(tensor.full_tensor() for _ in range(20)))
        for _ in range(3)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(results) == 60 and all(torch.equal(result, dense) for result in results)


def test_a_thread_of_backward_names_the_users_line():
    class Deeper(torch.autograd.Function):
        """Past sixty nested calls, the engine hands backward to another thread, as for a GPU."""

        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                leaf = torch.ones(1, requires_grad=True)
                if ctx.depth:
                    Deeper.apply(leaf, ctx.depth - 1).backward()
                else:
                    result = leaf * 2
                    result.register_hook(record)
                    result.backward()
            return gradient, None

    seen = []
    # A hook that is no code of the user's, like those of the library.
    names = {"seen": seen, "callsite": callsite, "threading": threading}
    source = "lambda _: seen.append((threading.current_thread(), callsite.user_site()))"
    record = eval(compile(source, internals.__file__, "eval"), names)
    for depth in range(58, 63):
        Deeper.apply(torch.ones(1, requires_grad=True), depth).backward()
    assert any(thread is not threading.main_thread() for thread, _ in seen)
    assert {site.code.co_filename for _, site in seen} == {__file__}
