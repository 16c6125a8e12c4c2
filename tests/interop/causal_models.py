"""Tiny language models of transformers, their data, and the settings of its `Trainer`."""

import copy

import peft
import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import build_twins, tiny_config

Causal = transformers.AutoModelForCausalLM
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 1}


def tiny_causal(kind="llama", **overrides):
    return Causal.from_config(tiny_config(kind, **overrides))


def causal_twins(kind="llama", **overrides):
    return build_twins(lambda: tiny_causal(kind, **overrides).eval())


def tensor_parallel(dense):
    """A copy under FSDP2 over tensor parallelism, on two ranks each."""
    model, mesh = copy.deepcopy(dense), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
    }
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    )


def tokens(rank):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(3, 100, (2, 6 + rank), generator=generator, device="cpu")
    return ids.to(torch.get_default_device())


def token_rows(count, length):
    return [{"input_ids": row, "labels": row} for row in torch.randint(3, 100, (count, length))]


def arguments_on(device, folder, **options):
    """`TrainingArguments` for any accelerator. Transformers itself knows a fixed list of them."""

    class Arguments(transformers.TrainingArguments):
        @property
        def device(self):
            assert super().device.type == "cpu"
            return torch.device(device, torch.accelerator.current_device_index())

    return Arguments(folder, **QUIET, **options)


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
