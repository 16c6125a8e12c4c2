"""From each rank's whole gradient to its shard of the mean.

[Note: held gradients]
Backward computes plain, whole gradients from the rank's own batch. As under DDP, those are what
tensor hooks and `autograd.grad` see. Just before autograd would add one to `.grad`, `accept` takes
it and attaches it to `.grad` as a `HeldGradient`. Without `wrap()` it is averaged at once. With it,
the gradients of a unit (one module's weights) are averaged together, or earlier if someone reads
`.grad`. Post-accumulate hooks, in which optimizers may step, run after the averaging. A gradient
that arrives sharded is a mean already.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shardtensor import internals
from shardtensor.comm import callsite, joined
from shardtensor.comm.agreement import agree
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.memory import for_each
from shardtensor.tensor import private, scope, transfer
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.gradients import allocate, flatten, layout_for
from shardtensor.tensor.storage import Role, Storage
from shardtensor.training import membership
from shardtensor.training.autograd.leaf import Leaf, tick
from shardtensor.training.autograd.link import link, link_unit

_HOOK_KEY = "shardtensor hook"


_accumulation = operator.attrgetter("accumulation")


class HeldGradient:
    """This rank's whole gradient, yet to be averaged. It is the `pending_work` of `.grad`."""

    __slots__ = ("replicas", "whole")

    def __init__(self, parameter: Storage) -> None:
        # None on a rank that has nothing to add, but has to take part.
        self.whole: Tensor | None = None
        # Replicas are never gathered, so the ranks compare them when they average instead.
        is_replica = parameter.sharding.shards == 1 and parameter.whole is None
        self.replicas = [parameter] if is_replica else ()

    def take(self, gradient: Storage, dtype: torch.dtype, device: torch.device) -> Tensor:
        whole, self.whole = self.whole, None
        if joined.by_ranks and whole is not None:
            join = joined.by_ranks.get(gradient.sharding.ranks)
            whole = whole if join is None else join.weigh_new(whole)
        if whole is None:
            return torch.zeros(gradient.numel, dtype=dtype, device=device)
        return whole.to(device)

    def __call__(self, gradient: Storage) -> None:
        gradient.sharding.require_member(gradient.name)
        channel = gradient.sharding.channel()
        with channel.lock, internals.outside_user_modes():
            agree(channel, "average", [gradient], written=self.replicas)
            if gradient.pending_work is not self:  # `agree` has cleaned up a failed backward
                return gradient.run_pending_work()
            whole = self.take(gradient, gradient.dtype, gradient.device).detach()
            gradient.pending_work = None
            plan = transfer.plan_for(gradient, [gradient.cuts], gradient.dtype)
            transfer.Averaging(plan, [gradient], [whole], "backward").complete()
            mark_reduced(gradient, channel.meetings, ("backward", callsite.user_position()))


def watch(tensor: Sharded) -> None:
    """Average the gradients of a leaf. Autograd takes a hook only while `requires_grad` is set."""
    if tensor.requires_grad and tensor.is_leaf and not (leaf := Leaf.of(tensor)).is_watched:
        leaf.is_watched = True
        tensor.register_hook(_hook_accumulator)


def link_with_intake(unsharded: Sequence[Tensor], parameters: Sequence[Sharded]) -> None:
    """Link weights to an `_Intake`, with torch functions off. See [Note: the link] in `link.py`."""
    if parameters:
        intake = _Intake(parameters)
        intake.lead_to(link_unit(unsharded, parameters, intake).next_functions)


class _Intake:
    """Accepts gradients straight from the link, before autograd casts them to the leaf's dtype.

    A gradient that a hook or `autograd.grad` wants to see is left to autograd.
    """

    def __init__(self, parameters: Sequence[Sharded]) -> None:
        self._parameters, self._leaves = parameters, list(map(Leaf.of, parameters))
        # For each parameter, its accumulator and the dictionary of that node's hooks.
        self._accumulators: list[tuple[Any, dict[int, Any]]] = []

    def lead_to(self, edges: Sequence[tuple[Any, int]]) -> None:
        for node, _ in edges:
            with node.register_prehook(_before_accumulating) as handle:
                self._accumulators.append((node, handle.hooks_dict_ref()))

    def __call__(self, wholes: list[Tensor | None]) -> None:
        is_recorded = torch.is_grad_enabled()
        with internals.without_torch_functions():
            for at, parameter in enumerate(self._parameters):
                whole, leaf, (node, its_hooks) = (
                    wholes[at],
                    self._leaves[at],
                    self._accumulators[at],
                )
                leaf.skips_hooks = True
                if hooks := internals.post_accumulate_hooks(parameter):
                    _wrap_hooks(hooks, _GatedHook)
                if len(hooks := internals.gradient_hooks(parameter)) > 1:
                    _wrap_hooks(hooks, _SkipIfNone)
                elif not (
                    whole is None
                    or is_recorded
                    or whole.layout is not torch.strided
                    or not (parameter.requires_grad and internals.will_accumulate(node))
                    or (its_hooks and {*its_hooks.values()} != {_before_accumulating})
                    # Under `no_sync()`, its hooks must wait for all its links.
                    or (leaf.accumulation and leaf.is_deferred)
                    or not (internals.get_grad(parameter) is None or can_accept(parameter))
                ):
                    accept(parameter, whole, is_ours=True)
                    wholes[at] = None


def is_deferred(parameter: Sharded) -> bool:
    """Whether `no_sync()` is putting off the averaging of this parameter's gradient."""
    return parameter._leaf is not None and parameter._leaf.is_deferred


def note_means(leaves: Sequence[Leaf]) -> None:
    for_each(setattr, leaves, itertools.repeat("averaged_at"), itertools.repeat(tick()))
    for accumulation in filter(None, dict.fromkeys(map(_accumulation, leaves))):
        accumulation.note_mean()


def can_accept(parameter: Sharded) -> bool:
    """Whether `.grad` is None or has the layout that we give it. Call with torch functions off."""
    gradient, store = internals.get_grad(parameter), parameter._store
    if gradient is None or not isinstance(gradient, Sharded):
        return gradient is None
    own, (window, cuts) = gradient._store, layout_for(parameter._window, store.cuts, store.dtype)
    return (
        gradient._window.key == window.key
        and (own.cuts, own.dtype) == (cuts, window.dtype)
        and (own.whole is None or own.role is Role.OWN_GRADIENT)
        and own.sharding.key == store.sharding.key
        and not gradient.requires_grad
    )


def accept(parameter: Sharded, whole: Tensor | None, *, is_ours: bool = False) -> None:
    """Take a whole gradient, if `can_accept`. With None, average only what `no_sync()` has left.

    `is_ours` says that nothing else refers to the gradient's memory.
    """
    leaf = parameter._leaf or Leaf.of(parameter)
    if parameter._is_copy:
        _refuse_copy(parameter._store)
    if whole is not None and (accumulation := leaf.accumulation) is not None:
        accumulation.note_gradient()
        if accumulation.defers:
            _add_to_own(parameter, whole)
            run_post_accumulate_hooks(parameter)
            return
    gradient, unit = gradient_of(parameter), membership.unit_of(parameter._store)
    store, window = gradient._store, gradient._window
    if whole is not None:
        held = hold(store, parameter._store)
        if held.whole is not None:  # add out of place: autograd may share either tensor
            held.whole = held.whole.to(whole.device, store.dtype) + flatten(whole, window)
        else:  # in a unit it waits to be averaged, and a later kernel may reuse its memory
            held.whole = flatten(whole, window, copies=unit is not None and not is_ours)
    if unit is None or not unit.average_later(parameter, store, whole is not None):
        store.materialize()
        note_means([leaf])
        store.pending_work = refuse_own if leaf.is_unsynced else None
        if whole is not None:
            run_post_accumulate_hooks(parameter)


def gradient_of(parameter: Sharded) -> Sharded:
    """`.grad`, ready for a mean to be added. A sum from `no_sync()` becomes its held gradient."""
    gradient = internals.get_grad(parameter)
    if gradient is None:
        gradient = allocate(parameter._store, parameter._window, is_numbered=False)
        internals.set_grad(parameter, gradient)
        return gradient
    private.require_same([gradient])
    if (store := gradient._store).role is Role.OWN_GRADIENT:
        own, store.role = store.whole, Role.GRADIENT
        store.set_whole(None)
        store.restart(0)
        hold(store, parameter._store).whole = own
    return gradient


def make_own(parameter: Sharded) -> None:
    """Gather a sharded `.grad`, so that the rank's own gradients can be added to it."""
    with internals.outside_user_modes():
        gradient = internals.get_grad(parameter)
        if gradient is not None and can_accept(parameter) and gradient._store.whole is None:
            private.require_same([gradient])
            (store := gradient._store).run_pending_work()
            if store.zeroed_at == store.digest.version and not store.is_exposed:
                _set_own_sum(store, store.allocate(store.numel).zero_())
            else:
                _set_own_sum(store, transfer.fetch_whole(store, "no_sync()").clone())


def average_in_place(parameter: Sharded, own: Tensor) -> None:
    """Average a plain `.grad`, such as a view of the user's buffer."""
    with torch.no_grad():
        mean = _Average.apply(own.to_dense(), parameter._store, parameter._window)
        own.copy_(read_values(mean, "backward"))


def _add_to_own(parameter: Sharded, whole: Tensor) -> None:
    make_own(parameter)
    if (gradient := internals.get_grad(parameter)) is None:
        gradient = gradient_of(parameter)
        flat = flatten(whole, gradient._window)
        _set_own_sum(gradient._store, flat.to(gradient.device, gradient.dtype, copy=True))
    else:
        gradient._store.whole.add_(flatten(whole, gradient._window).to(gradient.device))


def _set_own_sum(store: Storage, whole: Tensor) -> None:
    store.recut(store.sharding, store.cuts, None)
    store.set_whole(whole)
    store.pending_work = None
    store.role = Role.OWN_GRADIENT


def hold(gradient: Storage, parameter: Storage) -> HeldGradient:
    """The `HeldGradient` of a `.grad`, made if need be. Reading `.grad` now averages it."""
    held = gradient.pending_work
    if held is refuse_incomplete:
        refuse_incomplete(gradient)
    if not isinstance(held, HeldGradient):
        gradient.zeroed_at = -1
        held = gradient.pending_work = HeldGradient(parameter)
    return held


def refuse_incomplete(gradient: Storage) -> None:
    raise UnsupportedError(
        f"A backward pass has failed before {gradient.name} was averaged over the ranks. Call "
        "zero_grad() before the next step."
    )


def refuse_own(gradient: Storage) -> None:
    raise UnsupportedError(
        f"Under DDP, {gradient.name} would now be this rank's own, since the last forward ran "
        "under no_sync(). Here each micro-batch is averaged into the shards, so it can be used "
        "only after a backward whose forward has run outside no_sync(). To read or step on a "
        "rank's own gradient, pass whole_gradients=True to the DDP class, or --whole-gradients to "
        "`shardtensor run`. Each rank then holds all gradients whole while it accumulates."
    )


def mark_reduced(store: Storage, serial: int, write: Any) -> None:
    """Make the gradient's digest (its hash of writes) unique to it and to this step."""
    store.digest.add(serial, write)
    if store.number is None and store.queue is not None:  # ranks make gradients in any order
        store.number = store.queue.registry.add(store, store.digest.identity, serial)


def run_post_accumulate_hooks(parameter: Sharded) -> None:
    with internals.without_torch_functions():
        hooks = list(internals.post_accumulate_hooks(parameter).values())
    for hook in hooks:
        with internals.with_torch_functions(), torch.no_grad(), scope.editing():
            (hook.hook if isinstance(hook, _GatedHook) else hook)(parameter)


def _wrap_hooks(hooks: dict[int, Any], kind: type) -> None:
    hooks.update({key: kind(hook) for key, hook in hooks.items() if type(hook) is not kind})


class _SkipIfNone:
    """Wraps a tensor hook. Autograd would call it with None for a parameter that went unused."""

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook

    def __call__(self, gradient: Tensor | None) -> Any:
        return None if gradient is None else self._hook(gradient)


class _GatedHook:
    """Wraps a post-accumulate hook. Autograd would run it even when `accept` took the gradient."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.hook = hook

    def __call__(self, parameter: Sharded) -> None:
        if not Leaf.of(parameter).skips_hooks:
            self.hook(parameter)


def _hook_accumulator(gradient: Tensor | None) -> None:
    """Hook the accumulator as it runs. A leaf that held on to its own could never be freed."""
    if gradient is not None and internals.is_accumulating_gradient():
        handle = _own_hook(internals.running_node())
        hooks = handle.hooks_dict_ref()
        # Move our hook last, so that the user's hooks see the gradient.
        hooks[handle.id] = hooks.pop(handle.id)


def _own_hook(node: Any) -> Any:
    metadata = node.metadata
    if _HOOK_KEY not in metadata:
        metadata[_HOOK_KEY] = node.register_prehook(_before_accumulating)
    return metadata[_HOOK_KEY]


def _before_accumulating(gradients: tuple[Tensor | None]) -> tuple[Tensor | None] | None:
    (gradient,) = gradients
    if gradient is None:
        return None
    parameter = internals.running_node().variable
    with internals.without_torch_functions():
        if not (isinstance(parameter, Sharded) and parameter.requires_grad):
            return None
        leaf = Leaf.of(parameter)
        if leaf.accumulation is not None:
            leaf.accumulation.note_gradient()
        if isinstance(gradient, Sharded) and leaf.is_unsynced:
            # It is a mean already, which every rank adds to its own sum.
            gradient = _whole(gradient)
        if not isinstance(gradient, Sharded):
            if gradient.layout is not torch.strided:
                _refuse_sparse(parameter._store)
            whole, gradient = gradient, None
            is_plain = not isinstance(internals.get_grad(parameter), Sharded)
            if not torch.is_grad_enabled() and can_accept(parameter):
                accept(parameter, whole)
            elif leaf.is_deferred or (leaf.is_unsynced and is_plain):
                gradient = whole
            else:
                gradient = _Average.apply(whole, parameter._store, parameter._window)
                note_means([leaf])
        _wrap_hooks(internals.post_accumulate_hooks(parameter), _GatedHook)
        leaf.skips_hooks = gradient is None
    return (gradient,)


def _refuse_copy(store: Storage) -> NoReturn:
    raise UnsupportedError(
        f"A sharded copy of {store.name} has got a gradient. DDP would leave that on each rank, "
        "and a sharded gradient is averaged. Freeze the copy with `requires_grad_(False)`, use it "
        "under `torch.no_grad()`, or give it a DistributedDataParallel of its own."
    )


def _refuse_sparse(store: Storage) -> NoReturn:
    raise UnsupportedError(
        f"{store.name} has got a sparse gradient, and a sharded gradient is dense, which an "
        "optimizer may treat differently. Make the layer with sparse=False, and train it with a "
        "dense optimizer, such as Adam for SparseAdam. Call zero_grad() before you go on."
    )


def _whole(gradient: Sharded) -> Tensor:
    values = read_values(gradient, "backward").clone()
    if gradient.requires_grad and torch.is_grad_enabled():
        link([values], [gradient])
    return values


class _Average(torch.autograd.Function):
    """Averaging that autograd records: for `create_graph=True`, or a `.grad` that the user set."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, store: Storage, window: Window) -> Sharded:
        ctx.place, result = (store, window), allocate(store, window)
        hold(result._store, store).whole = flatten(whole, result._window)
        result._store.materialize()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Every rank's loss depends on the mean, so each gets the mean of their gradients."""
        if not isinstance(gradient, Sharded):
            gradient = _Average.apply(gradient, *ctx.place)
        assert isinstance(gradient, Sharded)
        return _whole(gradient), None, None
