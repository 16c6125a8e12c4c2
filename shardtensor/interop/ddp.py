"""`DistributedDataParallel`: torch's class, with the parameters sharded."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardtensor import internals
from shardtensor.comm import joined, world
from shardtensor.comm.agreement import agree
from shardtensor.construct.arguments import require_module
from shardtensor.construct.placements import shard_state
from shardtensor.construct.shard import shard
from shardtensor.errors import UnsupportedError
from shardtensor.interop.join import ADVICE, Joining
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.gradients import RANKS_OWN
from shardtensor.training import units as planning
from shardtensor.training.buffers import Buffers
from shardtensor.training.no_sync import no_sync
from shardtensor.training.schedule import Schedule
from shardtensor.training.unit import UNIT, Unit
from shardtensor.training.wrap import offload_of, wrap

# `shardtensor run` puts our class in this one's place.
TorchsClass: Any = nn.parallel.DistributedDataParallel

_SIGNATURE = inspect.signature(TorchsClass)
# The arguments that change DDP's result in a way that we cannot follow. The rest only tune it.
_REFUSED = {
    "delay_all_reduce_named_params": "Leave it out: gradients are averaged a unit at a time.",
    "param_to_hook_all_reduce": "Leave it out: gradients are averaged a unit at a time.",
    "mixed_precision": "Pass precision=MixedPrecisionPolicy(...) instead.",
}
_FOLLOWED = "_shardtensor_is_followed"
# The optimizers of the latest model, on all ranks but the first. That one may still be saving them
# when the others have returned from the script's `main`.
_latest: dict[int, Optimizer] = {}


class DistributedDataParallel(TorchsClass):
    """Shards `module` with the first rank's values, and trains it as torch's class would.

    It takes the arguments of torch's class, and those of `shardtensor.wrap()`. A module that is
    wrapped already keeps its settings, unless one of the latter is given.
    """

    # For `shardtensor run`: its options for `wrap()`, and what is called with each new instance.
    _defaults: ClassVar[dict[str, Any]] = {}
    _on_made: ClassVar[list[Callable[[Any], None]]] = []
    _is_saved_alone = True

    def __init__(
        self,
        module: nn.Module,
        *args: Any,
        units: planning.Choice = None,
        precision: Any = None,
        reshard_after_forward: bool | None = None,
        ignored_params: Iterable[Tensor] | None = None,
        keep_gathered: int | str | None = None,
        offload: Any = None,
        **kwargs: Any,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        require_module(module, "DistributedDataParallel")
        bound = _SIGNATURE.bind(module, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        for name, remedy in _REFUSED.items():
            if given.get(name) is not None:
                raise UnsupportedError(f"A sharded model cannot honour DDP's {name}. {remedy}")
        mesh = given["device_mesh"] or given["process_group"]
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        named = (*module.named_parameters(), *module.named_buffers())
        ignored = [t for name, t in named if name in self.parameters_to_ignore]
        ignored += [] if ignored_params is None else list(ignored_params)
        for tensor in ignored:
            if not isinstance(tensor, Sharded):
                vars(tensor)[RANKS_OWN] = True
        with (
            _keeping_buffers(module)
            if not given.get("init_sync", True)
            else contextlib.nullcontext()
        ):
            shard(module, mesh)
        if UNIT not in vars(module):
            keep_gathered = (
                self._defaults.get("keep_gathered") if keep_gathered is None else keep_gathered
            )
            offload = offload or self._defaults.get("offload")
        settings = units, precision, reshard_after_forward, ignored or None, keep_gathered, offload
        if UNIT not in vars(module) or any(setting is not None for setting in settings):
            wrap(
                module,
                units=units,
                precision=precision,
                reshard_after_forward=reshard_after_forward is not False,
                ignored_params=ignored,
                keep_gathered=keep_gathered or 0,
                offload=offload,
            )
        # As under DDP, only a call of this object broadcasts buffers, and not one of `module`.
        vars(module)[UNIT].stop_broadcasting()

        self.module, self.logger = module, None
        self.process_group = given["process_group"] or (
            mesh.get_group() if mesh else dist.group.WORLD
        )
        self.device = next((p.device for p in module.parameters()), torch.device("cpu"))
        self.device = getattr(offload_of(module), "device", self.device)
        self.device_type, self.is_multi_device_module = self.device.type, False
        self.device_ids = list(given["device_ids"] or ()) or None
        self.output_device = given["output_device"]
        wishes = given.get("forward_sync_buffers"), given["broadcast_buffers"], True
        self.forward_sync_buffers = next(wish for wish in wishes if wish is not None)
        for name in ("dim", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"):
            setattr(self, name, given[name])
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        self._has_run = False
        _latest.clear()
        _follow_optimizers(self._is_saved_alone)
        for callback in self._on_made:
            callback(self)

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_forward():
            if self.device_ids and self.device_type != "cpu":
                args, kwargs = internals.move_inputs(args, kwargs, self.device)
            return self.module(*args, **kwargs)

    @torch.compiler.disable
    def _around_forward(self) -> contextlib.ExitStack:
        if not self._has_run:  # before the activations need the memory
            self._has_run = True
            _follow_optimizers(self._is_saved_alone)
        Join.notify_join_context(self)
        stack, unit = contextlib.ExitStack(), vars(self.module).get(UNIT)
        if unit is not None:
            unit.syncs_buffers = self.require_forward_param_sync and self.forward_sync_buffers
            if torch.is_grad_enabled() and (joined.tellers or internals.is_under_join(self)):
                self._tell_joined_ranks(unit)
        stack.callback(self._after_forward)
        if not self.require_backward_grad_sync:
            stack.enter_context(self._deferring())
        return stack

    def _tell_joined_ranks(self, unit: Unit) -> None:
        if (channel := unit.channel) is not None:
            joining, defers = Joining.of(channel, _optimizers), not self.require_backward_grad_sync
            joining.tell(_serve_forward, unit.key, unit.syncs_buffers, defers)
            unit.buffer_source = joining.last_active

    def _after_forward(self) -> None:
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )

    def _deferring(self) -> contextlib.AbstractContextManager[None]:
        return no_sync(self.module)

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if (channel := vars(self.module)[UNIT].channel) is not None:
            channel.divides_by_all = kwargs.get("divide_by_initial_world_size", True)
            channel.advice = ADVICE
        return _JoinHook(self)

    def register_comm_hook(self, state: object, hook: object) -> NoReturn:
        raise UnsupportedError(
            "A sharded model has no buckets for a communication hook. To send smaller gradients, "
            "pass precision=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16)."
        )

    def _register_builtin_comm_hook(self, comm_hook_type: object) -> NoReturn:
        self.register_comm_hook(None, comm_hook_type)

    def _register_buffer_comm_hook(self, state: object, hook: object, *_: object) -> NoReturn:
        self.register_comm_hook(state, hook)

    def _register_fused_optim(self, optim: object, *args: Any, **kwargs: Any) -> NoReturn:
        self.register_comm_hook(None, optim)

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, {**state, "process_group": dist.group.WORLD})


class ForTrainers(DistributedDataParallel):
    """What `hf.Trainer` and the Lightning strategy train.

    They use `no_sync()` to accumulate, where whole gradients would take the memory of the whole
    model. Averaging each batch gives the same sum, so here only the buffers notice the block.
    """

    _is_saved_alone = False

    def _deferring(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class _JoinHook(JoinHook):
    """See [Note: joined ranks]."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model, self._unit = model, vars(model.module)[UNIT]

    def main_hook(self) -> None:
        if (channel := self._unit.channel) is not None:
            Joining.of(channel, _optimizers).follow(self._model.device)

    def post_hook(self, is_last_joiner: bool) -> None:
        model, unit = self._model, self._unit
        if (channel := unit.channel) is None:
            return
        joining = Joining.of(channel, _optimizers)
        joining.end(model.device, is_last=is_last_joiner)
        unit.buffer_source, unit.syncs_buffers = joining.last_active, model.forward_sync_buffers
        Buffers(model.module, unit).broadcast(channel, is_agreed=False)
        own = is_last_joiner and model.require_forward_param_sync
        model.require_forward_param_sync = agree(channel, "leave Join", (), own, merge=max)
        unit.buffer_source, unit.syncs_buffers = None, False


def _serve_forward(key: int, syncs_buffers: bool, defers: bool) -> None:
    """A forward with no batch, on a rank that has joined."""
    from shardtensor.training import hooks  # `wrap()` has imported it

    unit = Schedule.units[key]
    unit.syncs_buffers = syncs_buffers
    unit.buffer_source = Joining.of(unit.channel, _optimizers).last_active
    with torch.enable_grad(), no_sync(unit.module) if defers else contextlib.nullcontext():
        hooks.enter(unit.module, (), {})
        hooks.leave(unit.module, (), None)


@contextlib.contextmanager
def _keeping_buffers(module: nn.Module) -> Any:
    kept = [(buffer, buffer.clone()) for buffer in module.buffers() if not buffer.is_meta]
    yield
    for buffer, own in kept:
        buffer.data.copy_(own)


def _follow_optimizers(is_saved_alone: bool) -> None:
    """Torch keeps no list of optimizers, and tells no global hook when one loads its state."""
    _follow_at_first_step()
    for found in _optimizers():
        _follow(found)
        if is_saved_alone and _FOLLOWED in vars(found) and world.rank():
            _latest[id(found)] = found


def _optimizers() -> list[Optimizer]:
    return [o for o in gc.get_objects() if issubclass(type(o), Optimizer) and "state" in vars(o)]


@functools.cache
def _follow_at_first_step() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: _follow(optimizer))


def _follow(optimizer: Optimizer) -> None:
    """Shard the state that is whole, now and whenever more is loaded."""
    if torch.compiler.is_compiling() or _FOLLOWED in vars(optimizer):
        return
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    if any(isinstance(parameter, Sharded) for parameter in parameters):
        vars(optimizer)[_FOLLOWED] = True
        shard_state(optimizer)
        optimizer.register_load_state_dict_post_hook(shard_state)
