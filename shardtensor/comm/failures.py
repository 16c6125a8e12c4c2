"""What a rank tells the user when it has waited long for the others, or the backend has raised."""

import re

import torch.distributed as dist

from shardtensor.comm import callsite, groups
from shardtensor.errors import RankLostError, ShardError

_LONE_RANK_REMEDY = (
    "Every rank must run this line, since each holds a part of the values. One rank may read or "
    "write alone, or run a forward under torch.no_grad(). For anything else on one rank, put its "
    "code inside `with shardtensor.gathered(..., modifier_rank=0):`, which all ranks enter."
)
_OWN_COLLECTIVE_REMEDY = (
    "A rank that waits in one of the model's own collectives, such as SyncBatchNorm's, cannot "
    "serve the units that only other ranks run. If the ranks take different paths, give "
    "`shardtensor.wrap(model, units=...)` a unit that contains the whole branch, and make the "
    "module with the collective a unit."
)
_CONNECTION_REMEDY = (
    "If the ranks cannot connect, gloo may have picked the wrong network interface: set "
    "GLOO_SOCKET_IFNAME to the one that reaches the other hosts."
)
_BACKEND_REMEDY = (
    "If it is NCCL's, NCCL_DEBUG=WARN tells more. Each rank needs a GPU of its own, as from "
    'init(device="cuda") or torch.cuda.set_device(local_rank), with room for NCCL\'s buffers '
    "beside torch's cache. The ranks are now out of step, so restart the job."
)
_LOST_CONNECTION = re.compile(
    "gloo|lost touch|remote|connection|socket|timed out|timeout|aborted", re.IGNORECASE
)


def describe_stall(
    rank: int,
    purpose: str,
    waited: float,
    limit: float,
    advice: str,
    *,
    is_in_pass: bool,
    has_connected: bool,
) -> str:
    remedy = _OWN_COLLECTIVE_REMEDY if is_in_pass else _LONE_RANK_REMEDY
    return (
        f"Rank {rank} has waited {waited:.0f} s for the other ranks to {purpose}\n  at "
        f"{callsite.user_site()}\n{advice}{remedy} If the others are only busy, they have "
        f"{limit:g} s in all; {groups.TIMEOUT_VARIABLE} sets that."
    ) + ("" if has_connected else f" {_CONNECTION_REMEDY}")


def diagnose(
    error: RuntimeError, rank: int, purpose: str, *, has_connected: bool
) -> tuple[type[ShardError], str]:
    """The class and message of the error to raise in place of the backend's `error`."""
    if not _is_from_another_rank(error):
        return ShardError, (
            f"Rank {rank} cannot {purpose}, because of an error of its own: {error}\n  "
            f"at {callsite.user_site()}\n{_BACKEND_REMEDY}"
        )
    return RankLostError, (
        f"Rank {rank} cannot {purpose}: another rank has exited or failed.\n  at "
        f"{callsite.user_site()}\nThe backend says: {error}\nIf that rank crashed, its "
        f"own log says why. If it only finished early: {_LONE_RANK_REMEDY}"
    ) + ("" if has_connected else f" {_CONNECTION_REMEDY}")


def _is_from_another_rank(error: RuntimeError) -> bool:
    """Judge by the text: gloo raises plain errors, and NCCL raises one class for all causes."""
    is_network = isinstance(error, dist.DistNetworkError | dist.DistStoreError)
    return is_network or bool(_LOST_CONNECTION.search(str(error)))
