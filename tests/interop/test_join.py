"""Uneven numbers of training batches under torch's `Join`, beside torch's DDP."""

import contextlib
import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from loops import mean_sine, step_and_clear
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.algorithms.join import Join
from twins import DDP_CLASSES, assert_close, assert_same_state, batch, mlp

import shardtensor


def build(kind):
    torch.manual_seed(0)
    return kind(nn.Sequential(*mlp(), nn.BatchNorm1d(3)))


@pytest.mark.parametrize("divides_by_all", [True, False])
@on_every_device(3)
def test_ranks_train_on_after_others_have_run_out(divides_by_all):
    models = [build(kind) for kind in DDP_CLASSES]
    clips = shardtensor.clip_grad_norm_, nn.utils.clip_grad_norm_
    for model, clip in zip(models, clips, strict=True):
        optimizer = torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        with model.join(divide_by_initial_world_size=divides_by_all):
            for step in range([1, 4, 2][dist.get_rank()]):
                mean_sine(model, dist.get_rank(), step).backward()
                (clip if step % 2 else nn.utils.clip_grad_norm_)(model.parameters(), 0.05)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad(set_to_none=step != 2)
                if dist.get_rank() == 1:
                    model.module[0].weight.sum().item()
    # DDP's own replicas drift apart here, since each has its own moments, so all use the last's.
    assert_same_state(*models, assert_close, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("has_owners", [False, True])
@on_ranks(2)
def test_epochs_with_accumulation_and_a_rank_without_batches(has_owners):
    models = [build(kind) for kind in DDP_CLASSES]
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if has_owners and model is models[0]:
            optimizer = shardtensor.WholeTensorOptimizer(
                model.parameters(), type(optimizer), lr=0.1
            )
        for counts in ([4, 0], [2, 6], [2, 2]):
            with Join([model]):
                for step in range(counts[dist.get_rank()]):
                    with contextlib.nullcontext() if step % 2 else model.no_sync():
                        mean_sine(model, dist.get_rank(), step).backward()
                    if step % 2:
                        step_and_clear(optimizer)
    assert_same_state(*models, assert_close)
    assert all(p.grad is None for p in models[0].parameters())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([mlp(), mlp()])

    def forward(self, x, step):
        return self.branches[step // 2 % 2](x)


@pytest.mark.parametrize("scales", [False, True])
@on_ranks(2)
def test_plain_accumulation_unused_branches_and_a_head_outside(scales):
    results = []
    for kind in DDP_CLASSES:
        torch.manual_seed(0)
        model, head = kind(Branching(), find_unused_parameters=True), nn.Linear(3, 1)
        parameters = [*model.parameters(), *(() if scales else head.parameters())]
        replaced, optimizer = (
            torch.optim.Adam(parameters, r, eps=0.01, fused=True) for r in (1, 0.1)
        )
        scaler = torch.amp.GradScaler("cpu", enabled=scales)
        with Join([model]):
            for step in range(2 + 6 * dist.get_rank()):
                optimizer.zero_grad() if step % 2 == 0 else None
                scaler.scale(head(model(batch(dist.get_rank(), step), step)).mean()).backward()
                if step % 2:
                    scaler.step(optimizer), scaler.update()
                    optimizer.param_groups[0]["lr"] /= 2
        results.append((nn.ModuleList([model, head]), optimizer.param_groups[0]["lr"]))
    assert_same_state(results[0][0], results[1][0], assert_close)
    assert results[0][1] == results[1][1] and not replaced.state


@on_ranks(2)
def test_a_moving_average_stops_on_a_rank_that_has_joined():
    averages = []
    for kind in DDP_CLASSES:
        model = build(kind)
        weight, optimizer = model.module[0].weight, torch.optim.SGD(model.parameters(), 0.1)
        averages.append(average := copy.deepcopy(weight.data))
        with Join([model]):
            for step in range(1 + 2 * dist.get_rank()):
                mean_sine(model, dist.get_rank(), step).backward()
                step_and_clear(optimizer)
                average.lerp_(weight.data, 0.1).add_(weight.data * (step + 1))
    assert_close(*averages)
    dist.barrier()


def write_with_a_temporary():
    model = build(DDP_CLASSES[0])
    weight = model.module[0].weight
    with Join([model]):
        for step in range(1 + dist.get_rank()):
            mean_sine(model, dist.get_rank(), step).backward()
            weight.data.sub_(weight.grad * 0.1)


def test_a_write_that_joined_ranks_cannot_follow_raises():
    status, report = ranks.run_doomed(2, write_with_a_temporary, patience=1)[1]
    assert status == "failed" and "Under Join" in report and "weight.data.sub_" in report


def join_with_no_backend_for_the_host(device):
    backend = dist.get_backend_config().split(",")[-1]
    group, results = dist.new_group(backend=backend), []
    for kind in DDP_CLASSES:
        torch.manual_seed(0)
        results.append(model := kind(mlp().to(device), process_group=group))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with Join([model]):
            for step in range(1 + 2 * dist.get_rank()):
                model(batch(dist.get_rank(), step).to(device)).sin().mean().backward()
                step_and_clear(optimizer)
    assert_same_state(*results, assert_close)


def test_a_group_with_only_a_devices_backend_is_joined_on_the_host():
    ranks.run_afresh(2, join_with_no_backend_for_the_host, ranks.accelerator, on=ranks.accelerator)
