"""Torch's own samples for every operator: a fixed slice, or all of them with `--thorough`."""

import re
from pathlib import Path

import operator_suite
import pytest
import ranks

_DOCS = Path(__file__).parents[2] / "docs" / "operators.md"
_PARTS = 8


@pytest.mark.parametrize("part", range(_PARTS))
@pytest.mark.parametrize(("size", "device"), [(2, "cpu"), (3, "cpu"), (2, ranks.accelerator)])
def test_operators_are_right_or_refuse(size, device, part, request):
    is_thorough = request.config.getoption("--thorough")
    names = ranks.run(size, operator_suite.names, on=device)[0][part::_PARTS]
    names = names if is_thorough else names[size::24] if device == "cpu" else names[7::36]
    samples, limit = (1000, 1800) if is_thorough else (4, 240)
    wrong, refused = [], []
    for name in names:
        for problems, variants in ranks.run(
            size, operator_suite.check, name, samples, device, on=device, timeout=limit
        ):
            wrong += problems[:2]
            refused += [name] if variants else []
    assert not wrong, "\n".join(dict.fromkeys(wrong))
    listed = re.findall(r"`([\w.]+)`", _DOCS.read_text().partition("## What is refused")[2])
    assert set(refused) <= set(listed)
