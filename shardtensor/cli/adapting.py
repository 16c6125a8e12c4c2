"""For `shardtensor plan`: making a lazy model use memory as under QLoRA, with torch only."""

import json
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# The weights per float32 scale in bitsandbytes' 4-bit types. Its 8-bit type has a scale per row.
_BLOCK = 64
# With double quantisation a scale takes one byte, and this many scales share a float32 one.
_BLOCK_OF_SCALES = 256


class Quantisation(NamedTuple):
    """What a model's `quantization_config` says. `bits` is None for one that cannot be sharded."""

    method: str
    bits: int | None
    is_double: bool = False
    skipped: tuple[str, ...] = ()

    @staticmethod
    def of(model: Any) -> "Quantisation | None":
        given: Any = getattr(getattr(model, "config", None), "quantization_config", None)
        if not (settings := given.to_dict() if hasattr(given, "to_dict") else given):
            return None
        method, bits = settings.get("quant_method", "bitsandbytes"), None
        method = str(getattr(method, "value", method))
        if method == "bitsandbytes":
            bits = 4 if settings.get("load_in_4bit") else 8
        elif method == "torchao":
            kind = json.dumps(settings.get("quant_type"), default=str).lower()
            bits = 4 if re.search("int4|fp4", kind) else 8
        skipped = settings.get("llm_int8_skip_modules") or settings.get("modules_to_not_convert")
        is_double = bool(settings.get("bnb_4bit_use_double_quant"))
        return Quantisation(method, bits, is_double, tuple(skipped or ()))


def adapt(model: Any, lora: int, how: Quantisation | None) -> None:
    """Freeze the model, and add LoRA to each linear layer but the head. Call inside `init()`."""
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if name and layer is not head and (sizes := _sizes_of(layer)):
            if how and how.bits and not any(f".{part}." in f".{name}." for part in how.skipped):
                layer = _Quantised(*sizes, layer.bias, how)
            model.set_submodule(name, _Adapted(layer, *sizes, lora))


def not_quantised(model: nn.Module) -> dict[str, int]:
    """The bytes of each frozen weight that keeps its dtype, as embeddings and fused experts do."""
    named = model.named_parameters()
    return {name: p.nbytes for name, p in named if p.is_floating_point() and not p.requires_grad}


def _sizes_of(layer: Any) -> tuple[int, int] | None:
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return (layer.nx, layer.nf) if type(layer).__name__ == "Conv1D" else None  # GPT-2's


class _Quantised(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: Any, how: Quantisation) -> None:
        super().__init__()
        scales = inputs * outputs // _BLOCK if how.bits == 4 else outputs
        is_double = how.is_double and how.bits == 4
        nbytes = scales + 4 * scales // _BLOCK_OF_SCALES if is_double else 4 * scales
        nbytes += inputs * outputs * (how.bits or 8) // 8
        self.shape, self.bias = (outputs, inputs), bias
        self.weight = nn.Parameter(torch.empty(nbytes, dtype=torch.int8), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return _Dequantising.apply(x, self.weight, self.shape)


class _Dequantising(torch.autograd.Function):
    """Allocates what dequantising does: the whole weight, in the input's dtype, for one matmul."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.shape = shape
        return x @ x.new_empty(shape).t()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_empty(ctx.shape), None, None


class _Adapted(nn.Module):
    """A layer with a LoRA adapter. As in PEFT, the adapter is float32 whatever the model is."""

    def __init__(self, base: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(inputs, rank, bias=False, dtype=torch.float32)
        self.up = nn.Linear(rank, outputs, bias=False, dtype=torch.float32)

    @property
    def weight(self) -> Any:
        return self.base.weight

    def forward(self, x: Tensor) -> Tensor:
        result = self.base(x)
        return (result + self.up(self.down(x.to(self.down.weight.dtype))) * 2).to(result.dtype)
