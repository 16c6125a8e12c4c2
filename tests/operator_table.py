"""The documentation's table of operators. `python tests/operator_table.py FILE` refreshes it."""

import re
import sys
from collections import defaultdict
from pathlib import Path

from shardtensor import internals
from shardtensor.tensor import dispatch
from shardtensor.tensor.operands import name_of

_LISTED_KINDS = ("view", "local", "reduce", "rows")


def markdown() -> str:
    names: dict[str, set[str]] = defaultdict(set)
    for op in internals.aten_operators():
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
