"""The rule for operators that torch defines in terms of others."""

from typing import Any

from shardtensor import internals
from shardtensor.internals import Args, Kwargs, Op
from shardtensor.tensor.dispatch import rule


@rule("composite", where=internals.is_composite)
def decompose(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """Decompose `op`, which may hide a view. Under `inference_mode` torch has not done so."""
    with internals.resolving_lazy_bits():
        return internals.decompose(op, args, kwargs)
