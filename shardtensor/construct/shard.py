"""`shard()`: sharding modules and tensors that already exist."""

import enum
from collections.abc import Container, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement

from shardtensor import internals, layout
from shardtensor.comm import trace, tree
from shardtensor.comm.agreement import agree, first_difference
from shardtensor.comm.groups import local_device
from shardtensor.comm.sharding import Mesh, Sharding, resolve
from shardtensor.construct import adopt, aliases, conventions, deferral, refusals
from shardtensor.construct.quantised import prepare_all
from shardtensor.deferred import evaluate
from shardtensor.errors import MismatchError, UnsupportedError, UsageError
from shardtensor.layout import Window
from shardtensor.tensor import digest, former_alias, gradients, private, quantised, queue, transfer
from shardtensor.tensor.assign import cut, turn_sharded
from shardtensor.tensor.base import sharded, sharded_of
from shardtensor.tensor.deferred_storage import is_deferred, make_plain, summary_of
from shardtensor.tensor.operands import span_of
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.tensor.storage import Role, Storage

T = TypeVar("T", nn.Module, Tensor)
Named = list[tuple[str, Any]]


class IfDifferent(enum.Enum):
    """What becomes of a parameter of which the ranks have different values."""

    TAKE_FIRST = "all get the first rank's"
    KEEP = "each rank has its own, as a private copy"
    REFUSE = "MismatchError"


def shard(
    module_or_tensor: T, mesh: Mesh | None = None, placements: Sequence[Placement] | None = None
) -> T:
    """Shard a module's parameters, or a tensor, with the first rank's values. All ranks call this.

    Modules, parameters and sharded tensors are changed in place. Any other tensor is copied. With
    no `mesh` and no `placements`, parameters that are already sharded stay where they are, and the
    others are sharded on the same mesh.
    """
    return place(module_or_tensor, mesh, placements)


@queue.together()
def place(
    module_or_tensor: T,
    mesh: Mesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    syncs_buffers: bool = True,
    if_different: IfDifferent = IfDifferent.TAKE_FIRST,
) -> T:
    """`shard()`, with options that let each rank keep its own buffers or parameter values."""
    if isinstance(module_or_tensor, nn.Module):
        refusals.require_eager(module_or_tensor)
        prepare_all(module_or_tensor)
    named = _named_tensors(module_or_tensor)
    if not isinstance(module_or_tensor, nn.Module | nn.Parameter):
        make_plain([module_or_tensor])
    deferral.prepare_to_cut([tensor for _, tensor in named])
    placed = [(name, t) for name, t in named if isinstance(t, ShardedTensor)]
    plain = [(name, t) for name, t in named if not isinstance(t, ShardedTensor)]
    for name, tensor in plain:
        _check_can_shard(name, tensor)
    private.require_same([tensor for _, tensor in placed if tensor.requires_grad])
    if placed and mesh is None and placements is None:
        sharding = placed[0][1]._store.sharding.sharded
    else:
        mesh = placed[0][1]._store.sharding.mesh if placed and mesh is None else mesh
        sharding = resolve(mesh, placements, named[0][1].device if named else torch.device("cpu"))
        for _, tensor in placed:
            _move(tensor, sharding)

    if isinstance(module_or_tensor, nn.Module):
        if if_different is IfDifferent.REFUSE:
            _require_equal(plain, sharding)
        held = aliases.held_by(module_or_tensor, [t for _, t in plain if not is_deferred(t)])
        adopt_parameters(plain, sharding, held, keeps_own=if_different is IfDifferent.KEEP)
        if plain and not placed and syncs_buffers:
            sync_buffers(module_or_tensor, sharding)
        # A copy of a DDP model that is sharded explicitly gets averaged gradients.
        for _, tensor in placed:
            vars(tensor).pop("_is_copy", None)
        name_parameters(module_or_tensor)
        conventions.adapt(module_or_tensor)
    elif isinstance(module_or_tensor, nn.Parameter):
        adopt_parameters(plain, sharding, [])
    elif plain:
        (result,) = cut_first_ranks(plain, sharding, pack=True)
        store = result._store
        if store.is_resident and store.is_materialized:  # it shares the input's memory, so copy it
            store.recut(store.sharding, store.cuts, store.local.clone())
        return result.requires_grad_(module_or_tensor.requires_grad)
    return module_or_tensor


@queue.together()
def sync_buffers(module: nn.Module, sharding: Sharding) -> None:
    _take_first_ranks_values(adopt.shared_buffers(module, sharding, or_meta=True), sharding)


def name_parameters(module: nn.Module) -> None:
    """Name parameters in messages as `module` does, unless an outer module has named them."""
    for name, parameter in module.named_parameters():
        if isinstance(parameter, ShardedTensor) and not parameter._store.name.endswith(f".{name}"):
            parameter._store.label = name


def adopt_parameters(
    named: Named, sharding: Sharding, held: Named, *, keeps_own: bool = False
) -> None:
    """Turn plain parameters into sharded ones in place, one at a time.

    `held` are the buffers and attributes that share their memory. As inside `init()`, one that lies
    within a parameter becomes a view of its shards. If any does not, the parameters on that memory
    stay whole.
    """
    names = {id(tensor): name for name, tensor in named + held}
    found = aliases.sort([tensor for _, tensor in named], [alias for _, alias in held], names)
    aliased = aliases.warn_of_others(found, names)
    firsts = [(names[id(tied[0])], tied[0].data) for tied in found.to_cut]
    parts = cut_first_ranks(firsts, sharding, keeps_own=keeps_own, aliased=aliased)
    for tied, (name, _), part in zip(found.to_cut, firsts, parts, strict=True):
        part._store.role = Role.PARAMETER
        if is_deferred(tied[0]):
            deferral.give_shards(tied[0], part._store)
            continue
        for parameter in tied:
            former = turn_sharded(parameter, part._store, part._window)
        if not former.is_meta:
            former_alias.watch(part._store, former, has_same_values=name in aliased)
    for alias, parameter, window in found.to_follow:
        turn_sharded(alias, parameter._store, window)
    for parameters, others in found.to_leave_whole:
        group = parameters + others
        _take_first_ranks_values([(names[id(tensor)], tensor) for tensor in group], sharding)
        adopt.leave_whole(parameters, sharding, _identity(names[id(group[0])], sharding))


def _identity(name: str, sharding: Sharding) -> int:
    """A hash that names a new storage, and is the same on all ranks."""
    serial = 0 if sharding.index is None else sharding.channel().meetings
    return hash((serial, digest.of_text(name)))


def _named_tensors(subject: object) -> Named:
    if isinstance(subject, nn.Module):
        named = quantised.named_tensors(subject)
        return [(name, sharded_of(p)) for name, p in named if not nn.parameter.is_lazy(p)]
    if isinstance(subject, Tensor):
        return [(f"a tensor of shape {tuple(subject.shape)}", subject)]
    raise UsageError(f"shard() takes a module or a tensor, not {type(subject).__name__}.")


def _check_can_shard(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise UsageError(f"{name} has no shape yet. Run the module's first forward, then shard it.")
    if not tensor.is_meta and not adopt.can_adopt(tensor):
        raise UnsupportedError(
            f"{name} is a {type(tensor).__name__} with layout {tensor.layout}, and only dense, "
            "plain tensors can be sharded. For a DTensor, use ShardedTensor.from_dtensor()."
        )
    if not tensor.is_leaf:
        raise UsageError(f"{name} is part of an autograd graph. Shard its `.detach()`.")


def _move(tensor: ShardedTensor, sharding: Sharding) -> None:
    for part in (tensor, tensor.grad if tensor.is_leaf else None):
        if isinstance(part, ShardedTensor):
            store, window = part._store, part._window
            if store.whole is not None:
                raise UsageError(f"{store.name} cannot move inside gathered(). Move it outside.")
            if window.spans(store.numel, store.dtype):
                target = sharding if window.has_rows else sharding.replicated
                cuts = layout.row_cuts(window, target.shards)
            else:
                target, cuts = sharding, layout.chunk_cuts(store.numel, sharding.shards)
            transfer.redistribute(store, target, cuts, "shard()")


def cut_first_ranks(
    named: Named,
    sharding: Sharding,
    *,
    pack: bool = False,
    keeps_own: bool = False,
    aliased: Container[str] = (),
) -> Any:
    """Yield this rank's part of each of the first rank's tensors. Equal ones are not sent.

    With `keeps_own`, nothing is sent. A tensor that differs by rank then stays whole on each, as a
    private copy; see tensor/private.py. The tensors named in `aliased` share their memory with
    others, so they also get the first rank's values in place, as under DDP.
    """
    facts = _compare(named, sharding)
    for (name, _), (_, device_type, _) in zip(named, facts, strict=True):
        if device_type == "meta":
            raise UsageError(
                f"{name} is on the meta device, and has no values to shard. Build the model under "
                "shardtensor.init(lazy=True), or give it values on the first rank."
            )
    identities = [_identity(name, sharding) for name, _ in named]
    for (name, plain), fact, identity in zip(named, facts, identities, strict=True):
        window, device_type, is_same = fact
        device = local_device(device_type) if plain.is_meta else plain.device
        if is_same:
            part = cut(plain, sharding, device, identity, pack=pack)
            if is_deferred(plain):
                part._store.materialize()
        elif keeps_own:
            part = sharded(Storage.for_window(window, sharding, device, identity), window)
            private.begin_with(part._store, _flat(plain, window).clone())
        else:
            window = layout.compact(window, window.dtype) if pack else window
            part = sharded(Storage.for_window(window, sharding, device, identity), window)
            if sharding.index is not None:
                _scatter(plain, window, part._store, name, in_place=name in aliased)
            part._store.materialize()
        part._store.label = name
        yield part


def _require_equal(named: Named, sharding: Sharding) -> None:
    for (name, tensor), (*_, is_same) in zip(named, _compare(named, sharding), strict=True):
        if is_same or sharding.index is None:
            continue
        # Deferred tensors were compared by their logs of writes, which may differ for equal values.
        values = _flat(tensor, layout.at_start(Window.of(tensor)))
        if not _compare([(name, values)], sharding)[0][-1]:
            raise MismatchError(
                f"The ranks have different values of {name}. With init_sync=False, DDP would "
                "train them apart, but a sharded parameter has one value. Leave init_sync out, or "
                "give all ranks the same weights."
            )


def _flat(tensor: Any, window: Window) -> Tensor:
    """A plain or deferred tensor's values, as a flat storage with the strides of `window`."""
    with internals.outside_user_modes():
        if is_deferred(tensor):
            return evaluate.whole(tensor._store.contents)
        return (
            gradients.flatten(tensor.detach(), window) if window.dense else span_of(tensor.detach())
        )


def _scatter(plain: Tensor, window: Window, store: Storage, name: str, *, in_place: bool) -> None:
    sharding = store.sharding
    with internals.outside_user_modes():
        is_first = sharding.rank == sharding.first_rank
        whole = _flat(plain, window) if is_first else store.allocate(store.numel)
        trace.record("scatter", "shard()", name, window.nbytes)
        transfer.broadcast(sharding.channel(), sharding.first_rank, whole.to(store.device), name)
        store.local.copy_(whole[store.start : store.stop])
        if in_place and not is_first:
            once = layout.without_repeats(plain)
            plain.data[once] = layout.view_in(window, whole)[once]


def _compare(named: Named, sharding: Sharding) -> list[tuple[Window, str, bool]]:
    """For each tensor: the first rank's layout and device, and whether all ranks have the same."""
    own = []
    with internals.outside_user_modes():
        for name, tensor in named:
            values = summary_of(tensor) if len(sharding.ranks) > 1 else 0
            window = layout.at_start(Window.of(tensor))
            text = f"{name} ({trace.format_shape(tensor.shape)}, {tensor.dtype})"
            own.append((text, window, tensor.device.type, values))
    if sharding.index is None or not named:
        return [(window, device.replace("meta", "cpu"), False) for _, window, device, _ in own]
    channel = sharding.channel()
    texts = [entry[0] for entry in own]
    if not agree(channel, "shard", (), digest.of_text("\n".join(texts))).is_unanimous:
        _, sides = first_difference(channel, texts, "nothing")
        raise MismatchError(
            f"The ranks are sharding different things.\n{sides}\n"
            "Give shard() the same model on every rank of the mesh."
        )

    def merge(low: Any, high: Any) -> Any:
        same = [a if a == b else None for a, b in zip(low[1], high[1], strict=True)]
        return tree.first_given(low[0], high[0]), same

    is_first = sharding.rank == sharding.first_rank or channel.is_fake
    summaries = [
        hash((window.key, digest.of_text(kind), values)) for _, window, kind, values in own
    ]
    firsts, same = channel.combine((own if is_first else None, summaries), merge, lambda: "shard")
    pairs = zip(firsts or (), same, strict=True)
    return [(window, device, summary is not None) for (_, window, device, _), summary in pairs]


def _take_first_ranks_values(named: Named, sharding: Sharding) -> None:
    """Overwrite tensors that stay plain, such as buffers, with the first rank's values."""
    if sharding.index is None:
        return
    adopt.require_plain(buffer for _, buffer in named)
    facts = _compare(named, sharding)
    memories: dict[torch.UntypedStorage, Tensor] = {}
    for (name, buffer), (window, device_type, is_same) in zip(named, facts, strict=True):
        if is_same or device_type == "meta":
            continue
        with internals.outside_user_modes():
            if buffer.is_meta:  # give it memory, shared with its aliases
                if (blank := buffer.untyped_storage()) not in memories:
                    device = local_device(device_type)
                    memories[blank] = torch.empty(blank.nbytes(), dtype=torch.uint8, device=device)
                internals.give_memory(buffer, layout.view_in(Window.of(buffer), memories[blank]))
            window = layout.compact(window, window.dtype)
            store = Storage.for_window(window, sharding.replicated, buffer.device, 0)
            _scatter(buffer, window, store, name, in_place=True)
