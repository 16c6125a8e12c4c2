"""The documentation's table of operators. Run this with the page as argument to refresh it."""

import re
import sys
from collections import defaultdict
from pathlib import Path

import torch

from shardtensor.tensor import dispatch
from shardtensor.tensor.operands import name_of

_LISTED_KINDS = ("view", "local", "reduce", "rows")


def aten_operators():
    """Every overload that the dispatcher knows in the aten namespace."""
    names = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
    parts = (name.partition(".") for name in sorted(names))
    return [getattr(getattr(torch.ops.aten, a), b or "default") for a, _, b in parts]


def markdown() -> str:
    names: dict[str, set[str]] = defaultdict(set)
    for op in aten_operators():
        name = name_of(op)
        is_internal = name.startswith("_") or "backward" in name
        if name.startswith("_foreach_") and dispatch.rule_for(op).kind == "local":
            name, is_internal = "_foreach_*", False
        if not is_internal or name.startswith(("_fused", "_foreach", "_to_copy")):
            names[dispatch.rule_for(op).kind].add(name.removesuffix("_"))
    rows = (
        f"| {kind} | {', '.join(f'`{name}`' for name in sorted(names[kind]))} |"
        for kind in _LISTED_KINDS
    )
    return "\n".join(["| Rule | Operators, with their in-place forms |", "|---|---|", *rows])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    marked = r"(?<=<!-- table -->\n).*(?=\n<!-- end -->)"
    page.write_text(re.sub(marked, lambda _: markdown(), page.read_text(), flags=re.DOTALL))
