"""Process groups, devices and collectives."""

import os
import sys
import threading
import types
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from loops import output_sum
from ranks import on_accelerators, on_ranks
from torch import nn
from twins import (
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    build_twins,
    mlp,
    tensor_twins,
)

import scripts
import shardtensor
from shardtensor import internals, layout
from shardtensor.comm import callsite, channel, collectives, groups, transport
from shardtensor.comm.collectives import Plan
from shardtensor.layout import Window
from shardtensor.tensor import rng_sync

CPU = torch.device("cpu")


def gather_and_sum(shapes, device):
    own, cuts = channel.channel_of(range(dist.get_world_size())), []
    for rows, row, start, step in shapes:
        view = Window.of(torch.empty(rows, row)[start::step])
        cuts.append(layout.compact_cuts(view, layout.chunk_cuts(rows, own.size, row)))
    device = groups.local_device(device)
    wholes = [torch.arange(c.numel, device=device) + 100.0 * at for at, c in enumerate(cuts)]
    parts = [whole[slice(*c.span(own.index))] for whole, c in zip(wholes, cuts, strict=True)]
    with mock.patch.multiple(collectives, SMALL_NUMEL=20, MOST_PADDING=16):
        plan = Plan(own, cuts, torch.float64, device)
    buffer = torch.zeros(plan.numel, dtype=torch.float64, device=device)
    plan.gather(buffer, parts, str)()
    terms = [whole.double() * (own.index + 1) for whole in wholes]
    sums = plan.parts(plan.sum(terms, str)(), torch.float64)
    assert all(
        torch.equal(t, w.double() * (own.index + 1)) for t, w in zip(terms, wholes, strict=True)
    )
    for whole, part, offset, total in zip(wholes, parts, plan.offsets, sums, strict=True):
        assert buffer[offset : offset + len(whole)].tolist() == whole.tolist()
        assert total.tolist() == (part * sum(range(own.size + 1))).tolist()


shapes = st.tuples(
    st.integers(0, 13), st.sampled_from([1, 3, 20]), st.integers(0, 5), st.integers(1, 3)
)
# The fewest CPU ranks that use gloo's collectives in place of direct sends.
MANY = transport.MOST_DIRECT_PEERS + 1


@pytest.mark.parametrize(("size", "device"), [(4, "cpu"), (MANY, "cpu"), (4, ranks.accelerator)])
@given(shapes=st.lists(shapes, min_size=1, max_size=5))
def test_any_cuts_are_gathered_and_summed(size, device, shapes):
    ranks.run(size, gather_and_sum, shapes, device, on=device)


def read_and_move(device):
    tensor, dense = (twin.to(device) for twin in tensor_twins(13, 5))
    for read in (lambda t: t.flip(0), lambda t: t[3:, ::2].flip(0), lambda t: t[[1, 7, 8]]):
        assert_same_bits(read(tensor), read(dense))
    assert_same_bits(nn.Parameter(tensor[4::3].clone()), dense[4::3])


@pytest.mark.parametrize(("size", "device"), [(MANY, "cpu"), (3, ranks.accelerator)])
def test_reads_and_moves_work_on_torchs_collectives(size, device):
    ranks.run(size, read_and_move, device, on=device)


@on_ranks(MANY)
def test_a_model_trains_on_gloos_collectives():
    with mock.patch.multiple(collectives, SMALL_NUMEL=20, MOST_PADDING=16):
        model, dense = build_twins(mlp)
        backward_twins(shardtensor.wrap(model), dense, output_sum)
    assert_same_gradients(model, dense)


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
    assert [internals.backend_settings(g, CPU)[0].total_seconds() for g in ours] == [4321]
    assert dist.get_pg_count() == numbered


def test_our_groups_are_torchs_and_have_the_users_timeout():
    assert ranks.run_doomed(2, use_the_users_timeout) == [("ok", None)] * 2


def connect_over_no_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "no-such-interface"
    with pytest.raises(shardtensor.RankLostError, match="GLOO_SOCKET_IFNAME"):
        build_twins(mlp)


def test_a_failure_to_connect_names_the_variable():
    assert ranks.run_doomed(2, connect_over_no_interface) == [("ok", None)] * 2


@pytest.mark.parametrize("has_enough", [False, True])
@on_accelerators(1)
def test_a_model_built_on_the_cpu_can_move_if_each_rank_has_a_device(has_enough, device):
    ranks_here = torch.accelerator.device_count() + (not has_enough)
    with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(ranks_here)):
        assert groups.default_backend(CPU) == (dist.get_backend() if has_enough else "gloo")


CHOICES = {
    "none": (lambda: None, 3),
    "an import has initialised the device": (lambda: torch.sim.init(), 3),
    "set_device": (lambda: torch.sim.set_device(5), 5),
    "the first, by its index": (lambda: groups.local_device("sim:0"), 0),
}


def choose_device(choice):
    os.environ["LOCAL_RANK"] = "3"
    ranks.prepare_device("sim")
    CHOICES[choice][0]()
    return groups.local_device("sim").index


@pytest.mark.parametrize("choice", CHOICES)
def test_a_rank_takes_the_device_that_was_chosen_or_else_that_of_its_local_rank(choice):
    assert ranks.run_afresh(1, choose_device, choice) == [CHOICES[choice][1]]


def make_groups(port, device):
    made, helper = [], dist.distributed_c10d._new_process_group_helper

    def noting(*args, **options):
        if "simcl" in args[3]:
            own = options["backend_options"]
            is_urgent = getattr(own, "is_high_priority_stream", None)
            made.append((str(options["device_id"]), os.getenv("LOCAL_RANK"), is_urgent))
        return helper(*args, **options)

    dist.destroy_process_group()
    rank = int(os.environ.pop("RANK"))
    del os.environ["LOCAL_RANK"]
    os.environ["MASTER_PORT"] = str(port)
    os.environ.update(SLURM_PROCID=str(rank), SLURM_LOCALID=str(rank), SLURM_STEP_NUM_TASKS="2")
    ranks.prepare_device("sim")
    settings = timedelta(seconds=99), types.SimpleNamespace(is_high_priority_stream=False)
    with (
        mock.patch.object(dist.distributed_c10d, "_new_process_group_helper", noting),
        mock.patch.object(internals, "backend_settings", lambda *_: settings),
    ):
        with shardtensor.init(device=f"sim:{2 + rank}" if device == "sim" else "cpu"):
            model = mlp()
        model[0].weight.full_tensor()
    return made


@pytest.mark.parametrize("device", ["sim", "cpu"])
def test_groups_are_bound_to_the_device_of_the_weights_if_there_is_one(device):
    made = ranks.run_afresh(2, make_groups, scripts.free_port(), device)[1]
    on_device = [("sim:3", "1", None), ("sim:3", "1", True)]
    assert made == (on_device if device == "sim" else [("None", "1", None)])


def test_nccl_is_asked_to_connect_late_where_it_would_connect_at_once():
    connects_at_once = hasattr(dist.distributed_c10d, "ProcessGroupNCCL2")
    assert getattr(internals.lazy_nccl_options(), "lazy_init", False) == connects_at_once


def fail_in_the_backend(text, device):
    tensor = tensor_twins(40, 3)[0].to(device)
    with (
        mock.patch.object(internals, "start_all_gather", side_effect=dist.DistBackendError(text)),
        pytest.raises(shardtensor.ShardError) as caught,
    ):
        tensor.full_tensor()
    return type(caught.value).__name__, text in str(caught.value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("ncclInvalidUsage: Duplicate GPU detected", ("ShardError", True)),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'", ("ShardError", True)),
        ("ncclRemoteError: a remote process exiting prematurely", ("RankLostError", True)),
    ],
)
def test_only_a_lost_connection_is_blamed_on_another_rank(text, expected):
    on = ranks.accelerator
    assert ranks.run_afresh(2, fail_in_the_backend, text, on, on=on) == [expected] * 2


@on_accelerators(2)
def test_devices_of_two_models_do_not_draw_together(device):
    model = types.SimpleNamespace(multi_processor_count=(108, 132)[dist.get_rank()])
    with mock.patch.object(
        torch.get_device_module(device), "get_device_properties", lambda _: model
    ):
        with pytest.raises(shardtensor.MismatchError, match=r"(?s)108.*132.*on the CPU"):
            build_twins(mlp, device=device)
        assert_same_state(*(twin.to(device) for twin in build_twins(mlp)))


@on_ranks(2)
def test_hosts_with_other_cpu_kernels_do_not_draw_together():
    model, dense = build_twins(mlp)
    with mock.patch.object(rng_sync, "kernels_of", lambda _: ["AVX2", "AVX512"][dist.get_rank()]):
        for draw in (shardtensor.init()(mlp), model[0].weight.data.normal_):
            with pytest.raises(
                shardtensor.MismatchError, match=r"(?s)AVX2.*AVX512.*CPU_CAPABILITY"
            ):
                draw()
    assert_same_state(model, dense)


@on_accelerators(2)
def test_numbers_that_are_left_on_the_device_are_compared_later(device):
    model, _ = build_twins(mlp, device=device)
    torch._foreach_mul_([model[0].weight.data], torch.tensor(2.0, device=device))
    model[0].weight.full_tensor()
    torch._foreach_mul_([model[0].weight.data], torch.tensor(1.0 + dist.get_rank(), device=device))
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
