"""`wrap()` and `unwrap()`."""

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from torch import Tensor, nn

from shardtensor.comm import recording
from shardtensor.construct import optimizer_state, whole_tensors
from shardtensor.construct.arguments import require_module
from shardtensor.construct.shard import place
from shardtensor.errors import UsageError
from shardtensor.layout import Window
from shardtensor.tensor import digest, gradients, quantised
from shardtensor.tensor.base import sharded
from shardtensor.tensor.deferred_storage import make_plain
from shardtensor.tensor.sharded_tensor import ShardedTensor
from shardtensor.training import call, rounding, unsharded
from shardtensor.training import units as planning
from shardtensor.training.autograd import weight_functions
from shardtensor.training.budget import SharedBudget, checked_size
from shardtensor.training.offload import Offload
from shardtensor.training.pool import Pool
from shardtensor.training.precision import Precision, kept_in_float32
from shardtensor.training.settings import Settings
from shardtensor.training.unit import UNIT, Unit
from shardtensor.training.unwrapping import BEFORE_SCRIPT, outermost_wrapped, remove_units

if TYPE_CHECKING:
    from torch.distributed.fsdp import MixedPrecisionPolicy, OffloadPolicy

M = TypeVar("M", bound=nn.Module)


def wrap(
    module: M,
    *,
    units: planning.Choice = None,
    precision: "MixedPrecisionPolicy | None" = None,
    reshard_after_forward: bool = True,
    ignored_params: Iterable[Tensor] | None = None,
    broadcast_buffers: bool = True,
    keep_gathered: int | str = 0,
    offload: "OffloadPolicy | None" = None,
) -> M:
    """Gather parameters a unit at a time in forward and backward. Changes `module` in place.

    Inside forward `module.weight` is a whole, plain parameter; outside it is the sharded one. Plain
    parameters are sharded first, so all ranks must call this. Calling it again replaces the earlier
    settings. A submodule that is wrapped itself, before or after, keeps its own settings, and
    inherits only a `precision`, `keep_gathered` or `offload` that it has not set.

    Args:
        units: The submodules whose parameters are gathered together: modules, their names,
            classes, or a function that accepts modules. By default, the repeated blocks. The
            remaining parameters form the unit of `module` itself.
        precision: The dtypes for computing and for reducing gradients. Shards keep their own.
        reshard_after_forward: If False, gathered weights are kept for backward, which saves a
            gather and needs memory for the whole model.
        ignored_params: Parameters or buffers to leave alone, such as a rank's own experts. They
            are not sharded, cast, averaged or broadcast.
        broadcast_buffers: As in DDP, buffers get the first rank's values now and in each forward.
        keep_gathered: Bytes, or a size such as `"20GiB"`, of gathered units that each rank keeps
            until their weights are written.
        offload: With `CPUOffloadPolicy()`, shards, gradients and the optimizer's state are in host
            memory, and units are gathered on the accelerator.
    """
    require_module(module, "wrap")
    call.recover()
    settings = Settings(
        planning.choose(module, units),
        units is None,
        None if precision is None else Precision.of(precision),
        reshard_after_forward,
        broadcast_buffers,
        _checked_ignored(module, ignored_params),
        checked_size(keep_gathered),
        Offload.of(offload, module),
    )
    root = outermost_wrapped(module)
    settings_of = {m: s for m in root.modules() if (s := _settings_of(m))}
    earlier = settings_of.get(module)
    settings_of[module] = settings
    _mark_ignored(settings_of.values(), earlier.ignored if earlier else ())
    was_sharded = all(isinstance(p, ShardedTensor) for p in module.parameters())
    place(module, syncs_buffers=broadcast_buffers)
    remove_units(root)
    if settings.offload is not None:
        _offload(module, settings.offload)
    _add_units(root, settings_of)
    if not was_sharded:
        optimizer_state.follow_all()
    whole_tensors.report_after_next_step()
    weight_functions.watch_next_step()
    return module


def wrap_copy(module: nn.Module, precision: Any, offload: Any) -> None:
    """Wrap a just-sharded copy of a DDP model. It may differ by rank, so nothing is sent."""
    policy = None if precision is None else Precision.of(precision)
    chosen, offload = planning.choose(module, None), Offload.of(offload, module)
    settings = Settings(chosen, precision=policy, broadcast_buffers=False, offload=offload)
    if offload is not None:
        _offload(module, offload)
    _add_units(module, {module: settings})


def unwrap(module: M) -> M:
    """Undo `wrap()`. The parameters stay sharded."""
    require_module(module, "unwrap")
    call.recover()
    remove_units(module)
    return module


def offload_of(module: nn.Module) -> Offload | None:
    """The offload settings of a model or of its first offloaded part, if any."""
    units = (vars(submodule).get(UNIT) for submodule in module.modules())
    return next((unit.offload for unit in units if unit and unit.offload), None)


def _settings_of(module: nn.Module) -> Settings | None:
    return vars(module)[UNIT].settings if UNIT in vars(module) else None


def _checked_ignored(module: nn.Module, ignored: Any) -> list[Tensor]:
    is_list = isinstance(ignored, Iterable) and not isinstance(ignored, Tensor | str)
    tensors: list[Any] = list(ignored) if is_list else [] if ignored is None else [None]
    own = {id(t) for t in (*module.parameters(), *module.buffers())} if tensors else set()
    if not all(id(tensor) in own for tensor in tensors):
        raise UsageError(
            f"ignored_params must be a set or list of this {type(module).__name__}'s own "
            "parameters and buffers, such as set(model.expert.parameters())."
        )
    return tensors


def _mark_ignored(all_settings: Iterable[Settings], earlier: Iterable[Tensor]) -> None:
    for tensor in earlier:
        vars(tensor).pop(gradients.RANKS_OWN, None)
    for tensor in (t for settings in all_settings for t in settings.ignored):
        make_plain([tensor])
        if not isinstance(tensor, ShardedTensor):
            vars(tensor)[gradients.RANKS_OWN] = True


def _offload(module: nn.Module, offload: Offload) -> None:
    """Move the shards to the host, and buffers and ignored parameters to the accelerator."""
    moved: dict[Any, Any] = {}
    for _, tensor in quantised.named_tensors(module):
        if isinstance(tensor, ShardedTensor) and not tensor.is_cpu:
            store, gradient, tensor.grad = tensor._store, tensor.grad, None
            if store not in moved:  # move the storage itself, so that its views still share it
                everything = Window.flat(0, store.numel, store.dtype)
                moved[store] = sharded(store, everything).cpu()._store
            tensor.data = sharded(moved[store], tensor._window)
            tensor.grad = None if gradient is None else gradient.cpu()
    for submodule in module.modules():
        if next(submodule.parameters(), None) is None:
            submodule.to(offload.device)  # it may have state other than buffers, as a metric does
    for plain in (*module.buffers(), *filter(gradients.is_ranks_own, module.parameters())):
        if not isinstance(plain, ShardedTensor):
            plain.data = plain.data.to(offload.device)


class _Inherited(NamedTuple):
    """What a wrapped module inherits from the one around it, unless it sets its own."""

    precision: Precision = Precision()
    exact: Any = ()
    budget: SharedBudget | None = None
    offload: Offload | None = None


def _add_units(root: nn.Module, settings_of: dict[nn.Module, Settings]) -> None:
    # These import torch's compiler, which building a model does not need.
    from shardtensor.training import compiled, hooks

    compiled.recompute_casts_of_weights()
    unsharded.follow_assignments()
    chosen = [
        module for owner, settings in settings_of.items() for module in (owner, *settings.chosen)
    ]
    named = {
        m
        for owner, s in settings_of.items()
        for m in (owner, *(() if s.is_default_choice else s.chosen))
    }
    ignored = {id(tensor) for settings in settings_of.values() for tensor in settings.ignored}
    assigned = planning.assign(root, [module for module in chosen if module is not root], ignored)
    slots_of = {module: slots for module, _, slots in assigned if slots or module in named}
    stores = (slots[0].tensor._store for slots in slots_of.values() if slots)
    seed = hash(tuple((store.digest.identity, store.digest.twin) for store in stores))
    pool = Pool()
    positions = itertools.count()
    made: dict[nn.Module, list[Unit]] = {}

    def visit(module: nn.Module, path: str, settings: Settings, outer: _Inherited) -> list[Unit]:
        """The units of `module` and inside it, outermost first."""
        if module in made:
            return made[module]
        settings, position = settings_of.get(module, settings), next(positions)
        if module in settings_of and settings.precision is not None:
            exact = kept_in_float32(module, settings.precision.param_dtype)
            outer = outer._replace(precision=settings.precision, exact=exact)
        if module in settings_of:
            budget = (
                SharedBudget(settings.keep_gathered) if settings.keep_gathered else outer.budget
            )
            outer = outer._replace(budget=budget, offload=settings.offload or outer.offload)
        policy, exact, budget, offload = outer
        inner = [
            unit
            for name, child in module.named_children()
            for unit in visit(child, f"{path}.{name}".lstrip("."), settings, outer)
        ]
        if module not in slots_of and not (inner and planning.has_forward(module)):
            return inner
        slots, is_root = slots_of.get(module, []), module is root
        unit = vars(module)[UNIT] = Unit(
            path or type(module).__name__,
            slots,
            policy,
            # Backward begins with the outermost unit, so resharding it would only cost a gather.
            keeps_weights=not settings.reshard_after_forward or (is_root and bool(inner)),
            key=hash((seed, digest.of_text(path))),
            position=position,
            exact=frozenset(slot for slot in slots if slot[:2] in exact and not slot.path),
            inner=list(dict.fromkeys(inner)),
            settings=settings_of.get(module),
            module=module,
            is_entrance=module not in slots_of,
            pool=None if is_root else pool,
            budget=budget,
            offload=offload,
        )
        vars(module)[BEFORE_SCRIPT] = recording.refuse_script
        unit.handles = [
            module.register_forward_pre_hook(hooks.enter, prepend=True, with_kwargs=True),
            module.register_forward_hook(hooks.leave, always_call=True),
            module.register_state_dict_pre_hook(hooks.before_state_dict),
            module.register_load_state_dict_pre_hook(hooks.before_state_dict),
        ]
        for owner in dict.fromkeys(slot.owner for slot in slots) if policy.param_dtype else ():
            hook = owner.register_state_dict_post_hook(rounding.put_shards_in_state_dict)
            unit.handles.append(hook)
        unit.plan()
        made[module] = [unit, *inner]
        return made[module]

    visit(root, "", settings_of[root], _Inherited())
