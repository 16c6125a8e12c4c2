"""Which call's link the unsharded parameters of a unit lead to. See [Note: the link].

The parameters are lasting objects, so each forward replaces their history. But a custom function,
such as an adjoint solver's, may compute again in backward and ask for the gradients of the weights
that it has saved. So a call that is replaced before its backward gets anchors, and backward
restores its history from those.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from shardtensor import internals
from shardtensor.training.autograd import gradients
from shardtensor.training.autograd.link import Intake, link
from shardtensor.training.member import Member


class History:
    """Call its methods with torch functions off."""

    def __init__(self) -> None:
        self._call: Callable[[], Any] = lambda: None

    def begin(self, members: list[Member], call: Any, intake: Intake) -> None:
        self._replace(members, call)
        trained = [member for member in members if member.parameter.requires_grad]
        for at, group in enumerate(_groups(trained)):
            link([m.unsharded for m in group], [m.parameter for m in group], None if at else intake)

    def restore(self, members: list[Member], call: Any) -> None:
        if call.anchors and self._call() is not call:
            self._replace(members, call)
            for group, anchors in call.anchors:
                if all(map(_still_fits, group, anchors)):
                    link([member.unsharded for member in group], anchors)

    def _replace(self, members: list[Member], call: Any) -> None:
        previous, self._call = self._call(), weakref.ref(call)
        if previous is not None and previous.anchors is None and previous.saving():
            linked = [member for member in members if member.unsharded.requires_grad]
            previous.anchors = [(group, _anchors(group)) for group in _groups(linked)]


def _anchors(group: list[Member]) -> list[Tensor]:
    """Tensors with no memory, whose history leads to the present one of the parameters."""
    sources = [member.unsharded for member in group]
    with internals.outside_user_modes():
        anchors = [source.new_empty_strided(source.shape, [0] * source.dim()) for source in sources]
    link(anchors, sources)
    return anchors


def _still_fits(member: Member, anchor: Tensor) -> bool:
    now = member.unsharded
    return now.member is not None and (now.shape, now.dtype) == (anchor.shape, anchor.dtype)


def _groups(members: list[Member]) -> list[list[Member]]:
    """A hook on a parameter that goes unused must not be called, so those have a node each."""
    groups: list[list[Member]] = [[]]
    for member in members:
        if gradients.has_users_hooks(member.parameter):
            groups.append([member])
        else:
            groups[0].append(member)
    return groups
