"""Mixed precision: the dtypes of gathered weights, of inputs and outputs, and of reductions."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from shardtensor import internals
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

    def compute_dtype(self, owner: nn.Module, dtype: torch.dtype) -> torch.dtype | None:
        """What a parameter of `owner` is cast to, or None."""
        # Normalisation kernels want their weights in the dtype of their running statistics.
        has_statistics = (
            getattr(owner, "running_mean", None) is not None if self.param_dtype else False
        )
        is_cast = dtype.is_floating_point and dtype != self.param_dtype and not has_statistics
        return self.param_dtype if is_cast else None


def cast_floats(tree: Any, dtype: torch.dtype) -> Any:
    leaves, structure = internals.flatten_tree(tree)
    wrong = [isinstance(x, Tensor) and x.is_floating_point() and x.dtype != dtype for x in leaves]
    if not any(wrong):
        return tree
    cast = [x.to(dtype) if is_wrong else x for x, is_wrong in zip(leaves, wrong, strict=True)]
    return internals.unflatten_tree(cast, structure)
