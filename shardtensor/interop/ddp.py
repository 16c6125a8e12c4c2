"""`DistributedDataParallel`: torch's class, with the parameters sharded."""

import contextlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook

from shardtensor import internals
from shardtensor.comm import joined, world
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import channel_of
from shardtensor.construct import optimizer_state
from shardtensor.construct.arguments import require_module
from shardtensor.construct.shard import sync_buffers
from shardtensor.errors import UnsupportedError, UsageError
from shardtensor.interop import ddp_sharding
from shardtensor.interop.join import Joining
from shardtensor.training import ddp_copies
from shardtensor.training import units as planning
from shardtensor.training.autograd.no_sync import accumulating, average_next_backward, no_sync
from shardtensor.training.buffers import Buffers
from shardtensor.training.plain_parameters import ddp_models
from shardtensor.training.schedule import registry
from shardtensor.training.unit import UNIT, Unit
from shardtensor.training.wrap import offload_of

# Saved here, since `shardtensor run` replaces the name in torch with our class.
TorchsClass: Any = nn.parallel.DistributedDataParallel

_SIGNATURE = inspect.signature(TorchsClass)
# The arguments that change DDP's result in ways that we cannot reproduce, each with its remedy.
_REFUSED = {
    "delay_all_reduce_named_params": "Leave it out: gradients are averaged a unit at a time.",
    "param_to_hook_all_reduce": "Leave it out: gradients are averaged a unit at a time.",
    "mixed_precision": "Pass precision=MixedPrecisionPolicy(...) instead.",
}
# The arguments that torch's class stores as attributes of the same name.
_STORED_ARGUMENTS = (
    "batched_grad_copy",
    "dim",
    "find_unused_parameters",
    "gradient_as_bucket_view",
    "lazy_bucket_allocation",
    "mixed_precision",
    "skip_all_reduce_unused_params",
    "static_graph",
)
# Attributes of torch's class that have no effect here, but that scripts and libraries read.
_UNUSED = {
    "_delay_all_reduce_all_params": False,
    "_require_manual_backward_finalization": False,
    "_use_python_reducer": False,
    "broadcast_bucket_size": 250 * 2**20,
    "bucket_bytes_cap_default": True,
    "bucket_bytes_cap_list": (),
    "logger": None,
    "use_side_stream_for_tensor_copies": False,
}


class DistributedDataParallel(TorchsClass):
    """Shards `module`, starting from the first rank's values, and trains it as torch's DDP would.

    It takes the arguments of torch's class, and those of `shardtensor.wrap()`. If `module` is
    already wrapped, it keeps its settings, unless an argument of `wrap()` is given.

    Under `no_sync()`, each micro-batch's gradients are averaged into the shards, and `.grad` cannot
    be read until after the last micro-batch. With `whole_gradients=True`, each rank accumulates its
    own unsharded gradients instead, as under torch's DDP.

    With `shard_group=N`, each N consecutive ranks share one copy of the model (HSDP).
    """

    whole_gradients = _has_run = False

    # Callbacks of `shardtensor run`: before an instance is made, and then with the new instance.
    _before_made: ClassVar[list[Callable[[], None]]] = []
    _on_made: ClassVar[list[Callable[[Any], None]]] = []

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
        whole_gradients: bool | None = None,
        shard_group: int | None = None,
        **kwargs: Any,
    ) -> None:
        nn.Module.__init__(self)
        Joinable.__init__(self)
        require_module(module, "DistributedDataParallel")
        bound = _SIGNATURE.bind(module, *args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        _check_arguments(module, given)
        for check in self._before_made:
            check()
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        named = (*module.named_parameters(), *module.named_buffers())
        ignored = [t for name, t in named if name in self.parameters_to_ignore]
        ignored += [] if ignored_params is None else list(ignored_params)
        settings = {
            "units": units,
            "precision": precision,
            "reshard_after_forward": reshard_after_forward,
            "keep_gathered": keep_gathered,
            "offload": offload,
        }
        mesh = given["device_mesh"] or given["process_group"]
        ddp_sharding.shard_with_copies(
            module,
            ddp_sharding.grouped(module, mesh, shard_group),
            {name: value for name, value in settings.items() if value is not None},
            ignored,
            init_sync=given["init_sync"],
        )
        # As under DDP, only a call of this object broadcasts buffers, and not one of `module`.
        vars(module)[UNIT].stop_broadcasting()
        # As in torch, `broadcast_buffers=False` also skips the broadcast at construction, but
        # `forward_sync_buffers`, which overrides it, does not.
        at_start = given.get("forward_sync_buffers") is not None or given["broadcast_buffers"] in (
            None,
            True,
        )
        if given["init_sync"] and at_start and (sharding := vars(module)[UNIT].sharding):
            sync_buffers(module, sharding)

        self.module = module
        self.whole_gradients = bool(
            ddp_sharding.Defaults.whole_gradients if whole_gradients is None else whole_gradients
        )
        if not isinstance(self, ForTrainers):
            ddp_models.add(self)
        self._set_ddp_attributes(given)
        self.require_backward_grad_sync = self.require_forward_param_sync = True
        for callback in self._on_made:
            callback(self)

    def _set_ddp_attributes(self, given: dict[str, Any]) -> None:
        """Set the attributes that torch's class has, which scripts and its own methods read."""
        mesh, ignored = given["device_mesh"], self.parameters_to_ignore
        self.process_group: Any = (
            mesh.get_group() if mesh else given["process_group"] or dist.group.WORLD
        )
        if mesh is not None:
            self.device_mesh = mesh
        named = self.module.named_parameters()
        devices = list(dict.fromkeys(p.device for name, p in named if name not in ignored))
        offload = offload_of(self.module)
        devices = [offload.device] if offload else devices or [torch.device("cpu")]
        self.device, self.device_type = devices[0], devices[0].type
        self.is_multi_device_module = len(devices) > 1
        self.device_ids = self.output_device = None
        if given["device_ids"] and self.device_type != "cpu" and len(devices) == 1:
            first, output = given["device_ids"][0], given["output_device"]
            self.device_ids = [self._index_of(first)]
            self.output_device = self._index_of(first if output is None else output)
        choices = given.get("forward_sync_buffers"), given["broadcast_buffers"], True
        self.forward_sync_buffers = next(choice for choice in choices if choice is not None)
        for name, value in (
            {name: given[name] for name in _STORED_ARGUMENTS if name in given} | _UNUSED
        ).items():
            setattr(self, name, value)
        self.bucket_bytes_cap = int((given["bucket_cap_mb"] or 25) * 2**20)

    def _index_of(self, device: Any) -> int:
        index = device if isinstance(device, int) else torch.device(device).index
        return self.device.index if index is None else index

    @property
    def reducer(self) -> "_Reducer":
        return _Reducer(self.module)

    @property
    def named_module_buffers(self) -> dict[str, Tensor]:
        named = self.module.named_buffers()
        return {name: buffer for name, buffer in named if name not in self.parameters_to_ignore}

    @property
    def modules_buffers(self) -> list[Tensor]:
        return list(self.named_module_buffers.values())

    def _assign_modules_buffers(self) -> None:
        """Nothing to do, since the two properties above are computed on each use."""

    @property
    def broadcast_buffers(self) -> bool:
        return self.forward_sync_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self.forward_sync_buffers = value

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with self._around_forward():
            if self.device_ids:
                device = torch.device(self.device_type, self.device_ids[0])
                args, kwargs = internals.move_inputs(args, kwargs, device)
            return self.module(*args, **kwargs)

    @torch.compiler.disable
    def _around_forward(self) -> contextlib.ExitStack:
        if not self._has_run:  # a wrapper such as Lookahead tells nobody when it is made
            self._has_run = True
            optimizer_state.follow_all()
        optimizer_state.shard_state_of_hookless()
        Join.notify_join_context(self)
        stack, unit = contextlib.ExitStack(), vars(self.module).get(UNIT)
        if unit is not None:
            unit.syncs_buffers = self.require_forward_param_sync and self.forward_sync_buffers
            if torch.is_grad_enabled() and self._is_under_join():
                self._tell_joined_ranks(unit)
        stack.callback(self._after_forward)
        if not self.require_backward_grad_sync:
            stack.enter_context(self._deferring())
        return stack

    def _is_under_join(self) -> bool:
        return internals.is_under_join(self) or any(j.is_telling for j in joined.by_ranks.values())

    def _tell_joined_ranks(self, unit: Unit) -> None:
        if (channel := unit.channel) is not None:
            joining, defers = (
                Joining.of(channel, optimizer_state.all_optimizers),
                not self.require_backward_grad_sync,
            )
            joining.units.update([unit, *unit.inner])
            joining.tell(_serve_forward, unit.key, unit.syncs_buffers, defers)
            unit.buffer_source = joining.last_active

    def _after_forward(self) -> None:
        self.require_forward_param_sync = (
            torch.is_grad_enabled() and self.require_backward_grad_sync
        )

    def _deferring(self) -> contextlib.AbstractContextManager[None]:
        # When a rank joins, DDP drops what it has accumulated under `no_sync()`. So under `Join`,
        # those gradients must stay out of the shards.
        return accumulating(self.module, keeps_whole=self.whole_gradients or self._is_under_join())

    def join_hook(self, **kwargs: Any) -> JoinHook:
        if (channel := vars(self.module)[UNIT].channel) is not None:
            joining = Joining.of(channel, optimizer_state.all_optimizers)
            joining.divides_by_all = kwargs.get("divide_by_initial_world_size", True)
        return _JoinHook(self)

    # Join's own all-reduce runs on the CPU. A rank that has joined starts it before the collectives
    # that it repeats for the others, and they start it after those. NCCL can deadlock on that.

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> dist.ProcessGroup:
        if "cpu:" in dist.get_backend_config(self.process_group):
            return self.process_group
        ranks = world.compress(dist.get_process_group_ranks(self.process_group))
        return channel_of(ranks, self.process_group).spare_host_group(lambda: "enter Join")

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
        ddp_models.add(self)
        ddp_copies.mark(self.module, is_copy=False)


class ForTrainers(DistributedDataParallel):
    """The wrapper that `hf.Trainer` and the Lightning strategy put around their model.

    Their hooks may read gradients between micro-batches, so every backward is averaged at once, and
    `no_sync()` affects only the broadcast of buffers.
    """

    def _deferring(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("module"), name)


class _Reducer:
    """Replaces DDP's reducer, which Lightning and accelerate call to sync the next backward."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def prepare_for_backward(self, _outputs: object) -> None:
        average_next_backward(self._module)

    def _rebuild_buckets(self) -> bool:
        return False

    def _delay_all_reduce(self) -> None:
        """Each backward has averaged its gradients already."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(dist.Reducer, name) or name.startswith("__"):
            raise AttributeError(name)
        raise UnsupportedError(
            f"A sharded model has no buckets, and so no reducer.{name}. Leave out what calls it: "
            "each backward outside no_sync() averages its gradients by itself."
        )


class _JoinHook(JoinHook):
    """Runs on a rank that has run out of batches. See [Note: joined ranks] in join.py."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self._model, self._unit = model, vars(model.module)[UNIT]

    def main_hook(self) -> None:
        if (channel := self._unit.channel) is not None:
            Joining.of(channel, optimizer_state.all_optimizers).follow(self._model.device)

    def post_hook(self, is_last_joiner: bool) -> None:
        model, unit = self._model, self._unit
        if (channel := unit.channel) is None:
            return
        last = Joining.of(channel, optimizer_state.all_optimizers).end(
            model.device, is_last=is_last_joiner
        )
        unit.buffer_source, unit.syncs_buffers = last, model.forward_sync_buffers
        Buffers(model.module, unit).broadcast(channel, is_agreed=False)
        own = is_last_joiner and model.require_forward_param_sync
        model.require_forward_param_sync = agree(channel, "leave Join", (), own, merge=max)
        unit.buffer_source, unit.syncs_buffers = None, False


def _serve_forward(key: int, syncs_buffers: bool, defers: bool) -> None:
    """On a rank that has joined, take part in the collectives of the other ranks' forward."""
    from shardtensor.training import hooks  # `wrap()` has imported it

    unit: Any = registry.units[key]
    unit.syncs_buffers = syncs_buffers
    unit.buffer_source = Joining.of(unit.channel, optimizer_state.all_optimizers).last_active
    with torch.enable_grad(), no_sync(unit.module) if defers else contextlib.nullcontext():
        hooks.serve_forward(unit)


def _check_arguments(module: nn.Module, given: dict[str, Any]) -> None:
    for name, remedy in _REFUSED.items():
        if given.get(name) is not None:
            raise UnsupportedError(f"A sharded model cannot honour DDP's {name}. {remedy}")
    mesh = given["device_mesh"]
    if mesh is not None and (given["process_group"] is not None or mesh.ndim != 1):
        raise UsageError("Give DDP a process_group or a device_mesh of one dimension, not both.")
    if len(given["device_ids"] or ()) > 1:
        raise UsageError("device_ids must name one device, or be None.")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise UsageError(f"{name} has no shape yet. Run the module's first forward before DDP.")
        if hasattr(parameter, "_in_backward_optimizers"):
            raise UnsupportedError(
                f"{name} is stepped by _apply_optimizer_in_backward, which needs DDP's buckets. "
                "Step it in a hook from register_post_accumulate_grad_hook."
            )
