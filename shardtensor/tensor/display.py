"""The `repr` of a sharded tensor. It shows only what this rank holds, so it gathers nothing."""

import textwrap

from shardtensor import internals, layout
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.storage import Role


def describe(tensor: Sharded) -> str:
    with internals.without_torch_functions():
        store = tensor._store
        facts = [f"shape={tuple(tensor.shape)}", f"dtype={tensor.dtype}", str(store.sharding)]
        if store.device.type != "cpu":
            facts.insert(2, f"device='{store.device}'")
        if tensor.grad_fn is not None:
            facts.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>")
        elif tensor.requires_grad:
            facts.append("requires_grad=True")
        prefix = "Parameter containing:\n" if tensor._is_param else ""
        contents = textwrap.indent(_contents(tensor), "  ")
        return f"{prefix}Sharded({', '.join(facts)},\n{contents})"


def _contents(tensor: Sharded) -> str:
    store, window = tensor._store, tensor._window
    who = f"rank {store.sharding.rank}"
    if store.sharding.index is None:
        return f"{who} is outside the mesh"
    store.settle()
    if store.private is not None and store.whole is None:
        return f"{who} holds a copy of its own:\n{layout.view_in(window, store.private.values)}"
    if store.lazy and not store.is_materialized:
        return "not materialized"
    if store.role is Role.GRADIENT and store.pending_work is not None:
        return "not yet averaged over the ranks"
    if store.is_resident:
        return f"{who} holds all:\n{layout.view_in(window, store.resident)}"
    if store.cuts_for(window) is None:
        return f"{who} holds elements {store.start}:{store.stop} of its storage:\n{store.local}"
    parts = [
        f"{who} holds [{', '.join(f'{s.start}:{s.stop}' for s in box)}]:\n{store.view(piece)!r}"
        for box, piece in store.pieces(window)
    ]
    return "\n".join(parts) or f"{who} holds none of it"
