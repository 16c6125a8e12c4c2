"""Mixed precision: the dtypes of gathered weights, of inputs and outputs, and of reductions."""

import re
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import nn

from shardtensor.errors import UsageError


@dataclass(frozen=True)
class Precision:
    """The fields of FSDP2's `MixedPrecisionPolicy`, with the same meanings."""

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    cast_forward_inputs: bool = True

    @staticmethod
    def of(policy: Any) -> "Precision":
        if policy is None:
            return Precision()
        if not all(hasattr(policy, field.name) for field in fields(Precision)):
            raise UsageError(
                f"precision is {policy!r}. Use a torch.distributed.fsdp.MixedPrecisionPolicy, such "
                "as MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)."
            )
        return Precision(*(getattr(policy, field.name) for field in fields(Precision)))

    def compute_dtype(self, owner: nn.Module) -> torch.dtype | None:
        """The dtype that the floating parameters of `owner` are cast to, if any."""
        # Normalisation kernels want their weights in the dtype of their running statistics.
        return self.param_dtype if getattr(owner, "running_mean", None) is None else None


def kept_in_float32(model: nn.Module, dtype: torch.dtype | None) -> set[tuple[nn.Module, str]]:
    """The parameters that transformers would not load in `dtype`, by owner and name."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    exact: set[tuple[nn.Module, str]] = set()
    for module in model.modules() if dtype in (torch.float16, torch.bfloat16) else ():
        if globs := [glob for name in lists for glob in getattr(module, name, None) or ()]:
            pattern = re.compile("|".join(globs).replace("*", ".*"))
            for path, owner in module.named_modules():
                names = (name for name in owner._parameters if pattern.search(f"{path}.{name}"))
                exact.update((owner, name) for name in names)
    return exact
