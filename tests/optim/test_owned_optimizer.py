"""`WholeTensorOptimizer` beside its class on a dense twin, or under DDP."""

import copy
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import give_gradients
from ranks import on_accelerators, on_every_device, on_ranks
from torch import nn
from torch.distributed.tensor import Replicate
from torch.optim import SGD, AdamW, Muon, Optimizer
from torch.utils.flop_counter import FlopCounterMode
from twins import (
    assert_same_bits,
    assert_same_state,
    batch,
    build_twins,
    calls_in,
    mlp,
    reloaded,
    whole,
)

import shardtensor
from shardtensor import ShardedTensor, WholeTensorOptimizer, internals
from shardtensor.comm import trace
from shardtensor.optim.owned import batches


class Whitening(Optimizer):
    """It has the habits of third-party classes.

    It counts steps in its groups and on itself, writes to gradients, replaces tensors in its state,
    and keeps lists, numbers and matrices of other shapes there.
    """

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for p in (p for p in group["params"] if p.grad is not None):
                state, rows = self.state[p], p.grad.mul_(0.5).reshape(len(p) if p.dim() else 1, -1)
                if not state:
                    state.update(sides=[rows.new_zeros(len(rows), len(rows)), []], seen=0)
                state["sides"][0].addmm_(rows, rows.T)
                state["last"], state["seen"] = state["sides"][0] @ rows, state["seen"] + 1
                update = (state["last"] / state["last"].norm()).view_as(p)
                p.sub_(update * group["lr"] / (group["step"] + state["seen"]))
                self.finish(p)

    def finish(self, parameter):
        pass


class Counting(Whitening):
    def finish(self, parameter):
        parameter.data = parameter.data * (1 - 0.1 / self.calls)


def assorted():
    shapes = [(7, 5), (5,), (1, 9), (), (2, 3, 4), (6, 6), (3, 2), (11, 2)]
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    model.append(torch.randn(4, 7).t())
    model.append(torch.randn(5, 3, dtype=torch.float64))
    return model


def matrices():
    return nn.Sequential(*(nn.Linear(n, n + 1, bias=False) for n in range(5, 9)))


def step_twins(models, optimizers, steps):
    for step in steps:
        for model, optimizer in zip(models, optimizers, strict=True):
            give_gradients(model, step, skip=(0, 5) if step == 1 else ())
            optimizer.step()
    assert_same_state(*models)


def twin_optimizers(models, kind, **options):
    ours = WholeTensorOptimizer(models[0].parameters(), kind, **options)
    return ours, kind(models[1].parameters(), **options)


def assert_same_saved(got, want):
    got, want = reloaded(got.state_dict()), reloaded(want.state_dict())
    assert got["param_groups"] == want["param_groups"]
    torch.testing.assert_close(got["state"], want["state"], rtol=0, atol=0)


@on_every_device(2)
def test_muon_trains_as_under_ddp():
    model, dense = build_twins(matrices)
    calls = shardtensor.wrap(model), nn.parallel.DistributedDataParallel(dense)
    optimizers = twin_optimizers((model, dense), Muon, lr=0.05)
    for call, optimizer in zip(calls, optimizers, strict=True):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 5)
        for step in range(4):

            def closure(call=call, step=step):
                (loss := call(batch(dist.get_rank(), step)).square().mean()).backward()
                return loss

            assert optimizer.step(closure).requires_grad
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            schedule.step()
    assert_same_state(model, dense)
    assert_same_saved(*optimizers)


@on_every_device(1, 3)
def test_any_batches_give_the_bits_of_the_class_itself():
    # Adagrad makes its state in its constructor.
    for kind, budget in ((Counting, 100), (torch.optim.Adagrad, batches.BATCH_BYTES)):
        models = build_twins(assorted)
        optimizers = twin_optimizers(models, kind, lr=0.1)
        with mock.patch.object(batches, "BATCH_BYTES", budget), shardtensor.on_gather("raise"):
            step_twins(models, optimizers, range(3))
        assert_same_saved(*optimizers)
        for got, want in zip(*models, strict=True):
            assert_same_bits(got.grad, want.grad)


@pytest.mark.parametrize("placements", [None, [Replicate(), Replicate()]])
@on_ranks(4)
def test_copies_on_a_mesh_share_the_work_too(placements):
    mesh = dist.init_device_mesh("cpu", (2, 2))
    models = build_twins(assorted, mesh=mesh, placements=placements)
    optimizers = twin_optimizers(models, Whitening)
    step_twins(models, optimizers, range(3))
    assert_same_saved(*optimizers)
    held = [len(state["last"]._store.local) for state in optimizers[0].state.values()]
    dist.all_reduce(total := torch.tensor(held))
    assert any(held)
    assert total.tolist() == [p.numel() for p in optimizers[0].state]


@on_ranks(2)
def test_groups_and_plain_frozen_and_tied_parameters():
    models = build_twins(assorted)
    optimizers = []
    for model in models:
        model[6].requires_grad_(False)
        model.append(nn.Parameter(torch.ones(3, 3)))  # plain
        model.append(model[0])
        model.append(nn.Parameter(model[5].detach()))  # other objects on the same memory
        model.append(nn.Parameter(model[7].detach()[1::2]))
        named = list(model.named_parameters())
        groups = [{"params": named[:4], "lr": 0.3}, {"params": named[5:]}]
        is_ours = model is models[0]
        optimizers.append(WholeTensorOptimizer(groups, Whitening) if is_ours else Whitening(groups))
    assert not isinstance(models[0][10], ShardedTensor)
    step_twins(models, optimizers, range(2))
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.add_param_group({"params": [("4", model[4])], "lr": 0.2})
        optimizer.state[model[0]]["sides"][0].mul_(2)
        optimizer.state[model[1]]["sides"][0] = torch.eye(5)
        del optimizer.state[model[2]]
    step_twins(models, optimizers, range(2, 4))
    assert_same_saved(*optimizers)
    assert optimizers[0].defaults == optimizers[1].defaults


@on_ranks(2)
def test_a_step_is_traced_and_counts_as_a_write():
    model, _ = build_twins(matrices)
    optimizer, weight = WholeTensorOptimizer(model.parameters(), Muon), model[0].weight
    give_gradients(model, 0, skip=(1, 2, 3))
    before = weight._version, weight._store.digest.version, weight._store.digest.value
    with shardtensor.trace() as record:
        optimizer.step()
    after = weight._version, weight._store.digest.version, weight._store.digest.value
    assert all(old != new for old, new in zip(before, after, strict=True))
    assert [(e.kind, e.op, e.nbytes) for e in record.events] == [
        (kind, "WholeTensorOptimizer", weight.nbytes) for kind in ("gather", "gather", "scatter")
    ]

    give_gradients(model, 0)
    model[dist.get_rank()].weight.grad = None
    with pytest.raises(shardtensor.MismatchError):
        optimizer.step()
    give_gradients(model, 0)
    optimizer.param_groups[0]["lr"] = 0.1 + dist.get_rank()
    optimizer.step()
    with pytest.raises(shardtensor.DivergenceError):
        whole(weight)


@on_every_device(2)
def test_grad_scaler_skips_a_step_on_all_ranks():
    model, dense = build_twins(matrices)
    calls = shardtensor.wrap(model), nn.parallel.DistributedDataParallel(dense)
    for call, optimizer in zip(calls, twin_optimizers((model, dense), Muon), strict=True):
        scaler = torch.amp.GradScaler(torch.get_default_device().type, 4.0)
        for step in range(3):
            factor = torch.inf if (step, dist.get_rank()) == (1, 1) else 1
            scaler.scale(call(batch(dist.get_rank(), step)).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 2
    assert_same_state(model, dense)


@on_accelerators(2)
def test_a_step_does_not_wait_for_the_device_and_shards_may_be_on_the_host(device):
    models = build_twins(assorted, device=device)
    for model in models:
        model[0].data, model[5].data = model[0].data.cpu(), model[5].data.cpu()
    optimizers = twin_optimizers(models, Whitening)
    step_twins(models, optimizers, range(2))
    torch.get_device_module(device).set_sync_debug_mode("error")
    try:
        optimizers[0].step()
    finally:
        torch.get_device_module(device).set_sync_debug_mode("default")


@on_accelerators(2)
def test_batches_bound_the_memory(device):
    with shardtensor.init(device=device):
        model = nn.ParameterList(torch.ones(64, 64) for _ in range(40))
    optimizer, module = (
        WholeTensorOptimizer(model.parameters(), SGD),
        torch.get_device_module(device),
    )
    give_gradients(model, 0)
    with mock.patch.object(batches, "BATCH_BYTES", budget := 2 * model[0].nbytes):
        optimizer.step()
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        optimizer.step()
    assert module.max_memory_allocated() - before <= 4.1 * budget
    assert module.memory_allocated() == before


@on_ranks(2)
def test_state_dicts_pass_between_it_and_its_class():
    models = build_twins(assorted)
    optimizers = twin_optimizers(models, AdamW)
    step_twins(models, optimizers, range(2))
    stock = AdamW(models[0].parameters())
    stock.load_state_dict(reloaded(optimizers[1].state_dict()))
    ours = optimizers[0].state_dict()
    for state in (copy.deepcopy(ours), reloaded(ours), stock.state_dict()):
        fresh = WholeTensorOptimizer(models[0].parameters(), AdamW, lr=1.0)
        fresh.load_state_dict(state)
        assert_same_saved(fresh, optimizers[1])
        assert all(isinstance(t, ShardedTensor) for s in fresh.state.values() for t in s.values())
    model, fresh = copy.deepcopy((models[0], fresh))
    step_twins((model, models[1]), (fresh, optimizers[1]), range(2, 4))


@on_ranks(2)
def test_a_ddp_script_saves_all_the_state_on_one_rank():
    dense = mlp()
    models = copy.deepcopy(dense), dense
    optimizers = twin_optimizers(models, Whitening)  # before the model is sharded
    shardtensor.DistributedDataParallel(models[0])
    for step in range(3):
        step_twins(models, optimizers, [step])
        if dist.get_rank() == 0 and step < 2:
            assert_same_saved(*optimizers)
        if step == 0:  # after the next, the other rank goes straight on
            dist.barrier()


def resume(folder, kind, is_first):
    with ranks.default_device("sim" if torch.accelerator.is_available() else "cpu"):
        models = build_twins(assorted)
        optimizers = twin_optimizers(models, kind)
        if is_first:
            step_twins(models, optimizers, range(2))
            return shardtensor.save(models[0], folder, optimizer=optimizers[0])
        for step in range(2):
            give_gradients(models[1], step, skip=(0, 5) if step == 1 else ())
            optimizers[1].step()
        with shardtensor.trace() as record:
            shardtensor.load(models[0], folder, optimizer=optimizers[0])
        assert record.events == []  # each owner has read its own
        states = optimizers[0].state.values()
        assert all(isinstance(s.get("sides", [s.get("exp_avg")])[0], ShardedTensor) for s in states)
        step_twins(models, optimizers, range(2, 4))
        assert_same_saved(*optimizers)


@pytest.mark.parametrize(("kind", "device"), [(AdamW, "cpu"), (Whitening, ranks.accelerator)])
def test_a_checkpoint_continues_at_another_world_size(kind, device, tmp_path):
    ranks.run(2, resume, tmp_path, kind, True, on=device)
    ranks.run(3, resume, tmp_path, kind, False, on=device)


class Clipping(SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for g in self.param_groups for p in g["params"]], 1.0)
        super().step()


class Masking(Whitening):
    def __init__(self, params):
        super().__init__(params)
        self.masks = {p: p.abs() < 1e-3 for group in self.param_groups for p in group["params"]}

    def finish(self, parameter):
        parameter.masked_fill_(self.masks[parameter], 0)


class Noisy(Whitening):
    def finish(self, parameter):
        parameter.add_(torch.randn_like(parameter))


class Distributed(Whitening):
    def finish(self, parameter):
        dist.all_reduce(parameter)


class Remembering(Whitening):
    def finish(self, parameter):
        self.state["calls"] = self.calls


class Failing(Whitening):
    def finish(self, parameter):
        assert parameter.shape != (7, 5), "not this one"


@on_ranks(2)
def test_a_class_that_couples_tensors_is_refused():
    model, _ = build_twins(assorted)
    state = torch.get_rng_state()
    for kind, reason in (
        (Clipping, "depend on other tensors"),
        (Masking, "constructor"),
        (Noisy, "random numbers"),
        (Distributed, "communicates"),
        (Remembering, "no one parameter"),
        (torch.optim.LBFGS, "fails in a trial"),
    ):
        with pytest.raises(shardtensor.UnsupportedError, match=f"{kind.__name__}.*{reason}"):
            WholeTensorOptimizer(model.parameters(), kind)
    assert torch.equal(torch.get_rng_state(), state)
    with pytest.raises(ValueError, match="Muon only supports 2D"):
        WholeTensorOptimizer(model.parameters(), Muon)

    # A new instance would not know how many steps the others have made.
    optimizer = WholeTensorOptimizer([model[0]], Counting)
    optimizer.step()
    with pytest.raises(shardtensor.UnsupportedError):
        optimizer.add_param_group({"params": model[1]})
    assert len(optimizer.param_groups) == 1

    # In one process, the first assignment to `.data` would untie these.
    sharing = [model[0], nn.Parameter(model[0].data)]
    WholeTensorOptimizer(sharing, Whitening)
    with pytest.raises(shardtensor.UnsupportedError, match="share memory"):
        WholeTensorOptimizer(sharing, Counting)


@on_ranks(2)
def test_an_error_on_an_owner_reaches_all_ranks():
    model, _ = build_twins(assorted)
    give_gradients(model, 0)
    with pytest.raises(shardtensor.ShardError, match=r"(?s)which it owns.*not this one"):
        WholeTensorOptimizer(model.parameters(), Failing).step()
    assert whole(model[0]).isfinite().all()


@on_ranks(2)
def test_an_optimizer_that_gathers_at_every_step_is_told_once():
    trace._suggest_owners.cache_clear()
    model, _ = build_twins(matrices)
    give_gradients(model, 0)
    for kind, expected in ((AdamW, [0, 0, 0]), (Muon, [0, 1, 1])):
        optimizer, counts = kind(model.parameters()), []
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for _ in range(3):
                optimizer.step()
                counts.append(sum("WholeTensorOptimizer" in str(w.message) for w in seen))
        assert counts == expected


def simulate():
    def prepare(size, rank, shapes, kind, copies=1):
        dist.destroy_process_group()
        dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)
        with shardtensor.init(mesh=dist.init_device_mesh("cpu", (copies, size // copies))):
            model = nn.ParameterList(torch.zeros(shape) for shape in shapes)
        optimizer = WholeTensorOptimizer(model.parameters(), kind)
        give_gradients(model, 0)
        optimizer.step()
        return optimizer

    def flops(optimizer):
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        return counter.get_total_flops()

    dist.destroy_process_group()
    internals.start_fake_process_group(1)
    # Every rank holds a part of each, and rank 0 owns one in both worlds.
    tall = [(4096, 2)] * 8
    calls = {
        (size, copies): calls_in(prepare(size, 0, tall, Muon, copies).step)
        for size in (8, 4096)
        for copies in (1, 2)
    }
    llama = [(16, 16), (4, 16), (4, 16), (16, 16), (44, 16), (44, 16), (16, 44)] * 4
    shares = [flops(prepare(8, rank, llama, Muon)) for rank in range(8)]
    give_gradients(dense := nn.ParameterList(map(torch.zeros, llama)), 0)
    return calls, shares, flops(Muon(dense))


def test_ranks_share_the_arithmetic_and_calls_do_not_grow_with_the_world():
    ((status, figures),) = ranks.run_doomed(1, simulate)
    assert status == "ok", figures
    calls, shares, total = figures
    assert all(calls[4096, copies] <= 1.05 * calls[8, copies] for copies in (1, 2))
    assert sum(shares) == total
    assert max(shares) <= 1.3 * total / 8
