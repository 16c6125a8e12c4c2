"""From each rank's whole gradient to its shard of the mean.

[Note: held gradients]
Backward computes plain, whole gradients from the rank's own batch, and as under DDP that is what
tensor hooks and `autograd.grad` see. Just before autograd would add one to `.grad`, we take it, and
`.grad` holds it on the side. It is averaged at once, or with its unit under `wrap()`, or in a later
backward under `no_sync()`; reading `.grad` before then averages it there. Post-accumulate hooks,
in which optimizers step, run when all that is done. A sharded gradient is a mean already.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardtensor import internals, layout
from shardtensor.comm import callsite, world
from shardtensor.comm.agreement import agree
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Cuts, Window
from shardtensor.tensor import digest, transfer
from shardtensor.tensor.fallback import read_values
from shardtensor.tensor.sharded_tensor import ShardedTensor, StandIn, sharded
from shardtensor.tensor.storage import Role, Storage

# Marks a plain parameter or buffer that differs by rank, and that we leave alone.
RANKS_OWN = "_is_ranks_own"
_CHECKED_KEY = "shardtensor checked"
_HOOK_KEY = "shardtensor hook"
_GRADIENT = digest.of_text("gradient")
# For each device, the storage of the last parameter that autograd has recorded a use of there.
_last_trained: "weakref.WeakValueDictionary[torch.device, Storage]" = weakref.WeakValueDictionary()


class HeldGradient:
    """This rank's whole gradient, still to be added to the mean, as a `pending_work`."""

    __slots__ = ("replicas", "whole")

    def __init__(self, parameter: Storage) -> None:
        # None on a rank that has nothing to add, but has to take part.
        self.whole: Tensor | None = None
        # Replicas are never gathered, so this is where a difference between them comes to light.
        is_replica = parameter.sharding.shards == 1 and parameter.whole is None
        self.replicas = [parameter] if is_replica else ()

    def take(self, gradient: Storage, dtype: torch.dtype) -> Tensor:
        whole, self.whole = self.whole, None
        return gradient.allocate(gradient.numel, dtype).zero_() if whole is None else whole

    def __call__(self, gradient: Storage) -> None:
        gradient.sharding.require_member(gradient.name)
        channel = gradient.sharding.channel()
        with channel.lock, internals.outside_user_modes():
            agree(channel, "average", [gradient], written=self.replicas)
            if gradient.pending_work is not self:  # the meeting has ended a pass that had failed
                return gradient.catch_up()
            whole = self.take(gradient, gradient.dtype).detach()
            gradient.set_pending_work(None)
            mark_reduced(gradient, channel.meetings, ("backward", callsite.user_position()))
            plan = transfer.plan_for(gradient, [gradient.cuts], gradient.dtype)
            transfer.Averaging(plan, [gradient], [whole], "backward").complete()


def is_ranks_own(tensor: Tensor) -> bool:
    return RANKS_OWN in vars(tensor)


def watch(tensor: ShardedTensor) -> None:
    """Average the gradients of a leaf. Autograd takes a hook only while `requires_grad` is set."""
    if not tensor._is_watched and tensor.requires_grad and tensor.is_leaf:
        tensor._is_watched = True
        tensor.register_hook(_hook_accumulator)


def warn_of_plain_parameters() -> None:
    """Look, once in each training forward, for parameters whose gradients nobody averages."""
    frame = callsite.module_call(outermost=True) if torch.is_grad_enabled() else None
    if frame is None or _CHECKED_KEY in frame.f_locals or world.size() == 1:
        return
    frame.f_locals[_CHECKED_KEY] = True
    model = frame.f_locals["self"]
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return
    plain = {
        id(p)
        for module in internals.submodules(model)
        for p in module._parameters.values()
        if not isinstance(p, (ShardedTensor, StandIn))
        if p is not None and p.requires_grad and not is_ranks_own(p)
    }
    if plain:
        name = next(name for name, p in model.named_parameters() if id(p) in plain)
        warnings.warn(
            f"{name} is a plain trainable parameter in a sharded model ({len(plain)} in all). "
            "Its gradient is not averaged, so the ranks' copies will drift apart. Call "
            "shardtensor.shard(model) or shardtensor.wrap(model) after adding parameters. If it is "
            "meant to differ by rank, pass it to wrap() in ignored_params.",
            stacklevel=2,
        )


def note_training_on(store: Storage) -> None:
    """Backward has a thread for each device, and two would start collectives in any order."""
    _last_trained[store.device] = store
    if len(_last_trained) > 1:
        torch.autograd.set_multithreading_enabled(False)


def stand_in(tensor: ShardedTensor, values: Tensor) -> Tensor:
    """The plain `values` of `tensor`, in its place in the autograd graph."""
    if tensor.requires_grad and torch.is_grad_enabled():
        note_training_on(tensor._store)
        return _StandIn.apply(tensor, [values])
    return values


@functools.lru_cache(maxsize=8192)
def layout_for(window: Window, cuts: Cuts, dtype: torch.dtype) -> tuple[Window, Cuts]:
    """How the gradient of a window on a storage with these cuts and this dtype is laid out."""
    result = layout.compact(window, window.dtype)
    scaled = layout.rescale(cuts, dtype.itemsize, window.dtype.itemsize)
    if scaled is not None and window.nested:
        return result, layout.compact_cuts(window, scaled)
    return result, layout.row_cuts(result, cuts.shards)


def allocate(store: Storage, window: Window) -> ShardedTensor:
    """An unwritten gradient for a window, with the same owners."""
    result, cuts = layout_for(window, store.cuts, store.dtype)
    origin = hash((store.digest.identity, _GRADIENT, window.key, store.digest.twin))
    gradient = Storage(store.sharding, cuts, window.dtype, store.device, origin)
    gradient.label, gradient.role = store.label, Role.GRADIENT
    return sharded(gradient, result)


def flatten(gradient: Tensor, window: Window) -> Tensor:
    """A whole gradient in the memory order of the dense `window`."""
    if window.dtype.is_complex or gradient.is_neg():
        gradient = gradient.resolve_conj().resolve_neg()
    if gradient.stride() != window.stride:
        gradient = gradient.new_empty_strided(window.shape, window.stride).copy_(gradient)
    return gradient if len(window.shape) == 1 else gradient.as_strided((window.numel,), (1,))


def has_usual_gradient(parameter: ShardedTensor) -> bool:
    """Whether `.grad` is None or is laid out as ours are. Call this with torch functions off."""
    gradient, store = internals.get_grad(parameter), parameter._store
    if gradient is None or not isinstance(gradient, ShardedTensor):
        return gradient is None
    own, (window, cuts) = gradient._store, layout_for(parameter._window, store.cuts, store.dtype)
    return (
        gradient._window.key == window.key
        and (own.cuts, own.dtype) == (cuts, window.dtype)
        and own.whole is None
        and own.sharding.key == store.sharding.key
        and not gradient.requires_grad
    )


def gradient_of(parameter: ShardedTensor) -> ShardedTensor:
    """`.grad`, or else a new one that the mean will fill. Call this with torch functions off."""
    gradient = internals.get_grad(parameter)
    if gradient is None:
        gradient = allocate(parameter._store, parameter._window)
        internals.set_grad(parameter, gradient)
    return gradient


def accept(parameter: ShardedTensor, whole: Tensor) -> None:
    """Take a gradient for a parameter that `has_usual_gradient`. See [Note: held gradients]."""
    gradient = gradient_of(parameter)
    store, flat = gradient._store, flatten(whole, gradient._window)
    held = hold(store, parameter._store)
    # Neither is ours alone to write to.
    held.whole = flat if held.whole is None else held.whole.to(store.dtype) + flat
    if not ((trainer := parameter._store.trainer) and trainer.on_gradient_held(parameter, store)):
        store.materialize()
        run_post_accumulate_hooks(parameter)


def hold(gradient: Storage, parameter: Storage) -> HeldGradient:
    """What a gradient holds on the side. From now on, reading it averages that."""
    held = gradient.pending_work
    if held is refuse_incomplete:
        refuse_incomplete(gradient)
    if not isinstance(held, HeldGradient):
        gradient.set_pending_work(held := HeldGradient(parameter))
    return held


def refuse_incomplete(gradient: Storage) -> None:
    raise UnsupportedError(
        f"A backward pass has failed before {gradient.name} was averaged over the ranks. Call "
        "zero_grad() before the next step."
    )


def mark_reduced(store: Storage, serial: int, write: Any) -> None:
    """Make the digest differ from that of every other gradient, and of this one a step ago."""
    store.digest.add(serial, write)


def run_post_accumulate_hooks(parameter: ShardedTensor) -> None:
    with internals.without_torch_functions():
        hooks = list(internals.post_accumulate_hooks(parameter).values())
    for hook in hooks:
        with internals.with_torch_functions(), torch.no_grad():
            (hook.hook if isinstance(hook, _Gate) else hook)(parameter)


def gate_hooks(parameter: ShardedTensor, *, is_open: bool) -> None:
    """Say whether autograd is to run the post-accumulate hooks when it next reaches the leaf."""
    if hooks := internals.post_accumulate_hooks(parameter):
        hooks.update({key: _Gate(hook) for key, hook in hooks.items() if type(hook) is not _Gate})
        vars(parameter)["_skips_hooks"] = not is_open


def has_users_hooks(parameter: ShardedTensor, node: Any = None) -> bool:
    """Whether anyone else wants to see a leaf's gradient, at the leaf or at its accumulator."""
    if len(internals.gradient_hooks(parameter)) > 1:
        return True
    return node is not None and len(_own_hook(node).hooks_dict_ref()) > 1


class _Gate:
    """Autograd runs post-accumulate hooks even when it has added nothing."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.hook = hook

    def __call__(self, parameter: Tensor) -> None:
        if not vars(parameter).get("_skips_hooks"):
            self.hook(parameter)


def _hook_accumulator(gradient: Tensor | None) -> None:
    """A leaf that kept its accumulator alive could never be freed, so each is hooked as it runs."""
    if gradient is not None and internals.is_accumulating_gradient():
        _own_hook(internals.running_node())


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
        if not (isinstance(parameter, ShardedTensor) and parameter.requires_grad):
            return None
        if not isinstance(gradient, ShardedTensor):
            whole, gradient = gradient.to_dense(), None
            if torch.is_grad_enabled() or not has_usual_gradient(parameter):
                gradient = _Average.apply(whole, parameter._store, parameter._window)
            else:
                accept(parameter, whole)
        gate_hooks(parameter, is_open=gradient is not None)
    return (gradient,)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor, values: list[Tensor]) -> Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to_dense(), None


class _Average(torch.autograd.Function):
    """For `backward(create_graph=True)`, and for a `.grad` that the user has laid out."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, store: Storage, window: Window) -> ShardedTensor:
        ctx.place, result = (store, window), allocate(store, window)
        hold(result._store, store).whole = flatten(whole, result._window)
        result._store.materialize()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Every rank's loss depends on the mean, so each gets the mean of their gradients."""
        if not isinstance(gradient, ShardedTensor):
            gradient = _Average.apply(gradient, *ctx.place)
        assert isinstance(gradient, ShardedTensor)
        return stand_in(gradient, read_values(gradient, "backward")), None, None
