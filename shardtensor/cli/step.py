"""For `shardtensor plan`: running one training step, and measuring its peak memory by kind."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import shardtensor
from shardtensor import internals
from shardtensor.cli.dataless import DatalessMode
from shardtensor.cli.models import ModelError
from shardtensor.comm import callsite, collectives
from shardtensor.tensor import transfer
from shardtensor.tensor.storage import Storage
from shardtensor.training import containers, units
from shardtensor.training.gather import Bucket
from shardtensor.training.offload import Offload
from shardtensor.training.schedule.reduce import Reduce
from shardtensor.training.writes import Comparison

# The kinds of memory. The first three are sharded, and so shrink with the number of ranks.
KINDS = (
    "parameters",
    "gradients",
    "optimizer",
    "gathered_units",
    "reduction_buffers",
    "activations",
    "logits",
    "buffers",
)
LEFT_OUT = (
    "the CUDA context and NCCL's buffers",
    "the allocator's unused reserve",
    "compiled kernels, and memory that a kernel uses inside itself",
    "autocast, and other models of the job",
)

_MEDIA_INPUTS = "pixel_values", "input_features", "input_values"
_LIMITS_OF_LENGTH = "position_embeddings", "target_positions"
_DEFAULT_TOKENS = 2048
# The kind of memory that is allocated while one of these functions is on the stack.
_HANDLERS: dict[Any, str] = {
    Bucket.start.__code__: "gathered_units",
    Comparison.__init__.__code__: "gathered_units",
    Reduce.start.__code__: "reduction_buffers",
    transfer.Averaging.advance.__code__: "means",
    Offload.download.__code__: "gradients",
    Storage.add.__code__: "gradients",
}


@dataclasses.dataclass(frozen=True)
class Step:
    """The command line's options for the step."""

    batch: int = 1
    tokens: int | None = None
    input_shape: tuple[int, ...] | None = None
    precision: str | None = None
    recompute: bool = False
    accumulate: bool = False
    optimizer: str = "fused"
    lora: int | None = None
    bits: int | None = None
    offload: bool = False
    keep_gathered: int = 0

    def for_model(self, model: Any) -> "Step":
        config: Any = getattr(model, "config", None)
        config = config.get_text_config(decoder=True) if hasattr(config, "text_config") else config
        limits = (getattr(config, f"max_{name}", None) for name in _LIMITS_OF_LENGTH)
        longest = next(filter(None, limits), None)
        tokens = self.tokens or min(longest or _DEFAULT_TOKENS, _DEFAULT_TOKENS)
        return dataclasses.replace(self, tokens=tokens)


def prepare(model: Any, step: Step) -> tuple[torch.optim.Optimizer, Callable[[], None]]:
    """Wrap a model. Returns its optimizer, and a function that runs forward and backward."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if step.recompute:
        _recompute(model)
    dtype = step.precision and getattr(torch, step.precision)
    shardtensor.wrap(
        model,
        precision=MixedPrecisionPolicy(dtype, torch.float32) if dtype else None,
        keep_gathered=step.keep_gathered,
        # The CPU stands for the accelerator too.
        offload=Offload(torch.device("cpu"), pin_memory=False) if step.offload else None,  # type: ignore[arg-type]
    )
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    options: dict[str, Any] = {step.optimizer: True}
    return torch.optim.AdamW(trained, **options), lambda: _loss(model, step).backward()


def measure(model: nn.Module, step: Step) -> tuple[dict[str, int], int]:
    """The bytes of each kind at the device's peak, and the host's peak with offload.

    The step runs on tensors with no memory; see [Note: dataless tensors] in dataless.py.
    """
    on_host = KINDS[:3] if step.offload else ()
    tracker, phase, vocabulary = internals.MemoryTracker(KINDS), "parameters", _vocabulary(model)
    at_peak, host_bytes = dict.fromkeys(KINDS, 0), 0

    def on_call(operands: list[Tensor], results: list[Tensor]) -> None:
        nonlocal at_peak, host_bytes
        handled = _handled_kind() if phase == "activations" else ""
        takes_over = handled in ("reduction_buffers", "means")
        if handled == "means":  # averaged gradients, which offload then moves to the host
            handled = "reduction_buffers" if step.offload else "gradients"
        for tensor in operands if takes_over else ():
            tracker.count_as(tensor, handled)
        for tensor in results:
            is_logits = phase == "activations" and tensor.shape[-1:] == (vocabulary,)
            tracker.add(tensor, handled or ("logits" if is_logits else phase))
        now = tracker.now()
        host_bytes = max(host_bytes, sum(now[kind] for kind in on_host))
        now.update(dict.fromkeys(on_host, 0))
        at_peak = max(at_peak, now, key=lambda sizes: sum(sizes.values()))

    for buffer in model.buffers():
        tracker.add(buffer, "buffers")
    collectives.forget_indices()  # so that cached index tensors are made again, and counted
    with DatalessMode(on_call):
        for store in {
            p._store for p in model.parameters() if isinstance(p, shardtensor.ShardedTensor)
        }:
            store.restart(0)  # drop the pending initialisation
            tracker.count_as(store.materialize(), "parameters")
        phase = "gathered_units"  # `wrap` makes the index tensors that unpack gathers
        optimizer, run = prepare(model, step)
        phase = "gradients"
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad._store.materialize()
        phase = "optimizer"
        optimizer.step()  # makes its state
        if not step.accumulate:
            optimizer.zero_grad()
        phase = "activations"
        run()
        phase = "optimizer"
        optimizer.step()
    collectives.forget_indices()  # the cached ones have no real values
    return at_peak, host_bytes


def _handled_kind() -> str:
    return _HANDLERS.get(callsite.innermost_of(_HANDLERS), "")


def _recompute(model: Any) -> None:
    if hasattr(model, "activation_checkpointing_enable"):
        model.activation_checkpointing_enable()
        return
    for block in units.choose(model, None):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _vocabulary(model: Any) -> int | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    embeddings = (module for module in model.modules() if isinstance(module, nn.Embedding))
    table = head or next(embeddings, None)
    return None if table is None else table.weight.shape[0]


def _text_inputs(model: Any, tokens: Tensor, names: Any) -> dict[str, Any]:
    """The text inputs of a model that also takes audio or images, such as Whisper or CLIP."""
    if "decoder_input_ids" not in names:
        return {"input_ids": tokens} if "input_ids" in names else {}
    has_head = "labels" in names and model.get_output_embeddings() is not None
    return {"labels" if has_head else "decoder_input_ids": tokens, "use_cache": False}


def _loss(model: Any, step: Step) -> Tensor:
    tokens = torch.ones(step.batch, step.tokens or 0, dtype=torch.long)
    names = inspect.signature(model.forward).parameters
    if step.input_shape:
        dtype = next(p.dtype for p in model.parameters() if p.is_floating_point())
        inputs: Any = (sample := torch.ones(step.batch, *step.input_shape, dtype=dtype),)
        if hasattr(model, "main_input_name"):
            name = next((name for name in _MEDIA_INPUTS if name in names), model.main_input_name)
            if name == "input_ids":
                raise ModelError(
                    "This model takes tokens. Pass --tokens in place of --input-shape."
                )
            inputs = {name: sample} | _text_inputs(model, tokens, names)
    elif hasattr(model, "example_inputs"):
        inputs = model.example_inputs(step.batch, step.tokens)
    elif getattr(model, "main_input_name", None) == "input_ids":
        inputs = {"input_ids": tokens, **({"use_cache": False} if "use_cache" in names else {})}
        if "labels" in names and model.get_output_embeddings() is not None:
            inputs["labels"] = tokens
        if "decoder_input_ids" in names:
            inputs["decoder_input_ids"] = tokens
    elif _vocabulary(model) and not hasattr(model, "main_input_name"):
        inputs = (tokens,)
    else:
        raise ModelError(
            f"{type(model).__name__} does not take tokens, so pass the shape of one sample, as in "
            "--input-shape 3x224x224, or give it a method example_inputs(batch, tokens) that "
            "returns the arguments of its forward."
        )
    output = model(**inputs) if isinstance(inputs, Mapping) else model(*inputs)
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    if isinstance(output, Tensor) and output.shape == (*tokens.shape, _vocabulary(model)):
        return nn.functional.cross_entropy(output.flatten(0, 1).float(), tokens.flatten())
    return torch.stack([t.sum() for t in containers.tensors_in(output) if t.requires_grad]).sum()
