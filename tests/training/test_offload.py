"""Shards on the host and units on the accelerator, beside a dense twin on the accelerator."""

import pytest
import ranks
import torch
import torch.distributed as dist
from causal_models import arguments_on, losses_of, tiny_causal, token_rows
from loops import step_and_clear
from ranks import on_accelerators
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy
from twins import assert_close, assert_same_state, backward_twins, batch, build_twins, tanh_blocks

import shardtensor
from shardtensor.comm import collectives

WIDTH, DEPTH = 128, 24
UNIT_BYTES = 4 * WIDTH * (WIDTH + 1)
ACROSS = {"check_device": False, "atol": 1e-5, "rtol": 1e-3}


def blocks():
    return tanh_blocks(DEPTH, WIDTH)


def loss_of(model, rank):
    device = torch.accelerator.current_accelerator()
    return model(batch(rank, width=WIDTH).to(device)).float().square().mean()


@pytest.mark.parametrize("pins", [True, False])
@on_accelerators(1, 2)
def test_the_device_holds_a_few_units_and_the_result_is_the_same(device, pins, tmp_path):
    model, dense = build_twins(blocks)
    dense.to(device)
    shardtensor.wrap(model, offload=CPUOffloadPolicy(pins))
    assert model[0][0].weight._store.own_buffer.is_pinned() == pins
    optimizers = [torch.optim.AdamW(twin.parameters(), eps=1e-3) for twin in (model, dense)]
    for _ in range(2):
        for _ in range(2):
            backward_twins(model, dense, loss_of)
        norm = shardtensor.clip_grad_norm_(model.parameters(), 1e-3)
        assert_close(norm, nn.utils.clip_grad_norm_(dense.parameters(), 1e-3), **ACROSS)
        step_and_clear(*optimizers)
    assert_same_state(model, dense, assert_close, **ACROSS)
    shardtensor.save(model, tmp_path, optimizer=optimizers[0])
    shardtensor.load(model, tmp_path, optimizer=optimizers[0])
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    loss_of(model, 0).backward()
    optimizers[0].step()
    assert torch.accelerator.max_memory_allocated() - before < 9 * UNIT_BYTES
    state = optimizers[0].state[weight := model[0][0].weight]
    assert weight.is_cpu and weight.grad.is_cpu and state["exp_avg"].is_cpu


class AddsSlope(nn.Sequential):
    def forward(self, x):
        (slope,) = torch.autograd.grad(self[0](x).sin().sum(), self[0].bias)
        return self[0](x) + slope


@on_accelerators(2)
def test_forward_gets_the_slope_of_an_inner_units_weight_on_the_device(device):
    model, dense = build_twins(lambda: AddsSlope(nn.Linear(WIDTH, WIDTH)))
    shardtensor.wrap(model, units=[nn.Linear], offload=CPUOffloadPolicy())
    assert_close(loss_of(model, dist.get_rank()), loss_of(dense.to(device), dist.get_rank()))


@on_accelerators(2)
def test_a_model_on_the_device_moves_to_the_host_under_the_drop_in_and_a_policy(device):
    def build():
        return nn.Sequential(*blocks()[:3], nn.BatchNorm1d(WIDTH)).to(device)

    model, reference = build_twins(build)[0], build_twins(build)[0]
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    calls = [
        shardtensor.DistributedDataParallel(model, precision=policy, offload=CPUOffloadPolicy()),
        shardtensor.DistributedDataParallel(reference, precision=policy),
    ]
    for call in calls:
        with call.no_sync():
            loss_of(call, dist.get_rank()).backward()
        loss_of(call, dist.get_rank() + 1).backward()
        torch.optim.SGD(call.parameters(), 1).step()
    assert model[0][0].weight.is_cpu and model[3].running_mean.device.type == device
    assert_same_state(model, reference, assert_close, **ACROSS)
    assert model(batch(0, width=WIDTH)).device.type == device  # inputs follow the model


@on_accelerators(2)
def test_quantised_weights_are_offloaded(device):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model, dense = (twin.requires_grad_(False) for twin in build_twins(lambda: blocks()[:3]))
    for twin in (model, dense):
        quantize_(twin, Int8WeightOnlyConfig())
    shardtensor.wrap(model, offload=CPUOffloadPolicy())
    inputs = [batch(0, width=WIDTH).to(place).requires_grad_() for place in (device, "cpu")]
    for twin, x in zip((model, dense), inputs, strict=True):
        twin(x).square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad, **ACROSS)
    assert model[0][0].weight.qdata.is_cpu and model[0][0].weight.qdata.to_local().shape[0] == 64


@pytest.mark.parametrize("is_fused", [False, True])
@on_accelerators(2)
def test_a_gradient_scaler_takes_the_same_steps(device, is_fused):
    model, reference = (build_twins(lambda: blocks()[:2])[0] for _ in range(2))
    shardtensor.wrap(model, offload=CPUOffloadPolicy()), shardtensor.wrap(reference.to(device))
    for twin in (model, reference):
        optimizer = torch.optim.Adam(twin.parameters(), eps=1e-3, fused=is_fused)
        scaler = torch.amp.GradScaler(device, 1024.0)
        for factor in (1, torch.inf, 1):
            scaler.scale(loss_of(twin, dist.get_rank()) * factor).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 512
    assert_same_state(model, reference, assert_close, **ACROSS)
    with pytest.warns(UserWarning, match="no longer offloaded"):
        loss_of(model.to(device), 0)


@on_accelerators(2)
def test_units_of_small_tensors_leave_little_on_the_device(device):
    before, collectives.SMALL_NUMEL = collectives.SMALL_NUMEL, WIDTH * WIDTH
    try:
        start = torch.accelerator.memory_allocated()
        model = shardtensor.wrap(build_twins(blocks)[0], offload=CPUOffloadPolicy())
        loss_of(model, 0).backward()
        assert torch.accelerator.memory_allocated() - start < 8 * UNIT_BYTES
    finally:
        collectives.SMALL_NUMEL = before


def test_another_policy_is_refused():
    with pytest.raises(shardtensor.UsageError, match="CPUOffloadPolicy"):
        shardtensor.wrap(nn.Linear(2, 2), offload=True)


def with_the_trainer(folder, device, options):
    model = tiny_causal("llama")
    data = token_rows(8, 4)
    arguments = arguments_on(
        device, folder, max_steps=2, learning_rate=0.01, optim="sgd", save_strategy="no"
    )
    trainer = shardtensor.hf.Trainer(model, arguments, train_dataset=data, **options)
    trainer.train()
    return losses_of(trainer), model.device.type


def with_lightning(folder, device, options):
    import lightning
    from lightning.pytorch.accelerators import CPUAccelerator

    class Any(CPUAccelerator):
        def setup_device(self, device):
            pass

    class Strategy(shardtensor.lightning.ShardTensorStrategy):
        root_device = torch.device(device, torch.accelerator.current_device_index())

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = blocks()[:3], []

        def training_step(self, x):
            loss = self.net(x + torch.ones(WIDTH, device=self.device)).square().mean()
            self.losses.append(loss.item())
            self.place = self.net[0][0].weight.device
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator=Any(), devices=2, strategy=Strategy(**options), max_steps=2, **quiet,
        default_root_dir=folder,
    )  # fmt: skip
    data = torch.utils.data.DataLoader(batch(2, width=WIDTH))
    trainer.fit(module := Module(), data)
    return module.losses, module.place.type


@pytest.mark.parametrize("train", [with_the_trainer, with_lightning])
def test_the_trainers_take_the_options(train, tmp_path):
    device, options = ranks.accelerator, {"offload": CPUOffloadPolicy(), "keep_gathered": "9KB"}
    got, want = (
        ranks.run_afresh(2, train, tmp_path / name, device, given, on=device)[0]
        for name, given in (("offloaded", options), ("plain", {}))
    )
    assert got == (pytest.approx(want[0], rel=1e-4), "cpu") and want[1] == device
