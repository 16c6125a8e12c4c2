"""Torch's `Join`, under which some ranks train on after others have run out of batches.

[Note: joined ranks]
A rank that has run out of batches has "joined". It still holds shards, which must be gathered,
averaged and updated. So the active ranks tell it of each call that needs all ranks: a forward, a
backward, a write to a weight or a gradient, an optimizer's step. It repeats that call with no
batch, on a second thread, since `Join` keeps the main thread busy with collectives of its own. Any
other use of a sharded tensor is handled as in [Note: acting alone] in comm/rounds.py.

A unit is a group of parameters that are gathered together; see training/unit.py.
"""

import contextlib
import functools
import gc
import operator
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardtensor import internals
from shardtensor.comm import groups, joined, sections
from shardtensor.comm.agreement import agree
from shardtensor.comm.channel import Channel
from shardtensor.comm.sections import Section
from shardtensor.errors import ShardError, UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import scope
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.operands import replace
from shardtensor.tensor.storage import Role, Storage
from shardtensor.training import membership
from shardtensor.training.plan import UnitParameter
from shardtensor.training.schedule import registry
from shardtensor.training.unit import Unit

_ACTION = "train on, or follow those that do, under Join"
ADVICE = (
    "This job uses Join. A rank that has run out of batches follows only calls of the DDP object, "
    "backward, in-place writes to weights and gradients, and an optimizer's steps. It misses an "
    "assignment to `.data` or `.grad`, a call of `.module` with gradients, and the steps of a "
    "scheduler, whose state it must load afterwards. If that is the cause, give all ranks equally "
    "many batches. Otherwise: "
)
# The attributes that `GradScaler` sets on a fused optimizer for the length of a step.
_SCALER_ATTRIBUTES = "grad_scale", "found_inf"


class _Request(NamedTuple):
    """A call for the joined ranks to repeat. If its function is None, all ranks have joined."""

    call: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The numbers of the parameters whose `.grad` is None, by unit. `zero_grad()` calls no operator,
    # so this is how the joined ranks learn of it.
    without_gradient: dict[int, list[int]]


class Joining:
    """The state of `Join` for one set of ranks. It implements `joined.Join`."""

    advice = ADVICE
    is_telling = False
    # Join's `divide_by_initial_world_size`: whether a mean counts the joined ranks too.
    divides_by_all = True
    _thread: threading.Thread | None
    _error: BaseException | None

    def __init__(self, channel: Channel, optimizers: Callable[[], Iterable[Optimizer]]) -> None:
        self._channel, self._optimizers = channel, optimizers
        # The units of the models that train under `Join`.
        self.units: weakref.WeakSet[Unit] = weakref.WeakSet()
        # By the key of each unit, a bit for each parameter that was in its last gradient average.
        self._used: dict[int, int] = {}
        self._begin_anew()

    @staticmethod
    def of(channel: Channel, optimizers: Callable[[], Iterable[Optimizer]]) -> "Joining":
        if not isinstance(found := joined.by_ranks.get(channel.ranks), Joining):
            found = joined.by_ranks[channel.ranks] = Joining(channel, optimizers)
        return found

    def tell(self, function: Any, *args: Any, **kwargs: Any) -> None:
        """Have the joined ranks call `function`. All active ranks call this."""
        with internals.without_torch_functions():
            call, kwargs = replace(_TO_NAME, _name, (function, *args), kwargs)
            missing = {
                key: [p.number for p in parameters if internals.get_grad(p.sharded) is None]
                for key, parameters in _parameters_by_unit().items()
            }
        self._meet(_Request(call, kwargs, missing))
        self.is_telling = False
        if self.active < self._channel.size:
            self._require_followed(None)
            self.is_telling = function is not None

    def follows_write_to(self, target: Sharded) -> bool:
        """Whether the joined ranks repeat a write to `target`, as for weights and gradients."""
        scope.recover()
        store = target._store
        if not self.is_telling or sections.current() is not None or store.whole is not None:
            return False
        if store.role is Role.GRADIENT:
            return store.site is None  # false for a copy that the script has made of a gradient
        unit = membership.unit_of(store)
        return isinstance(unit, Unit) and unit in self.units and store in unit.plan().on_store

    def weigh_new(self, gradient: Tensor) -> Tensor:
        return gradient if self.divides_by_all or self._share == 1 else gradient / self._share

    def weigh_earlier(self, parts: Sequence[Tensor]) -> None:
        """Scale the accumulated gradients, as DDP's mean would with zeros from the joined ranks."""
        for part in parts if self.divides_by_all and self._share < 1 else ():
            part.mul_(self._share)

    def still_used(self, unit: int, used: int) -> int:
        """The parameters that count as used. As in DDP, joined ranks claim the earlier ones."""
        self._used[unit] = used | (self._used.get(unit, 0) if self._share < 1 else 0)
        return self._used[unit]

    def follow(self, device: torch.device) -> None:
        """On a rank that has joined, start the thread that repeats the others' calls."""
        self._raise_any_error()
        if self._thread is None:
            self.is_telling = False
            stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
            self._thread = threading.Thread(target=self._follow, args=(stream,), daemon=True)
            self._thread.start()

    def end(self, device: torch.device, *, is_last: bool) -> int:
        """Wait until all ranks have joined. Returns the highest rank that trained to the end."""
        if is_last:
            self.tell(None)
        else:
            self.follow(device)
            self._thread.join()  # type: ignore[union-attr]
        self._raise_any_error()
        last = self.last_active
        self._begin_anew()
        return last

    def _begin_anew(self) -> None:
        self._thread = self._error = None
        # The number of active ranks, their fraction of all ranks, and the highest of them, whose
        # buffers DDP broadcasts.
        self.active, self._share, self.last_active = (
            self._channel.size,
            1.0,
            self._channel.ranks[-1],
        )

    def _meet(self, own: _Request | None) -> _Request:
        """Exchange the next call. Active ranks give theirs, and joined ranks give None."""

        def merge(low: Any, high: Any) -> Any:
            return low[0] + high[0], *(high if high[0] else low)[1:]

        channel = self._channel
        said = int(own is not None), channel.ranks[channel.index], own
        self.active, self.last_active, request = agree(channel, _ACTION, (), said, merge=merge)
        self._share = self.active / channel.size if request.call[0] is not None else 1
        return request

    def _require_followed(self, lacked: str | None) -> None:
        """Raise on all ranks if any joined rank has `lacked` an argument of the call."""
        if lacked := agree(self._channel, _ACTION, (), lacked, merge=lambda a, b: a or b):
            self.is_telling = False
            raise UnsupportedError(
                f"Under Join, the ranks that have run out of batches cannot follow a call that "
                f"uses {lacked}, which they lack. Use no temporary, as in `w.sub_(w.grad, "
                "alpha=0.1)`, or give all ranks equally many training batches."
            )

    def _follow(self, stream: torch.Stream | None) -> None:
        try:
            if stream is not None:  # a new thread starts on device 0 and its default stream
                groups.local_device(stream.device)
                torch.accelerator.set_stream(stream)
            with self._channel.expecting_long_waits():
                while self._repeat(self._meet(None)):
                    pass
        except BaseException as error:
            self._error = error
            if not isinstance(error, ShardError):  # tell the other ranks, or they would wait
                with contextlib.suppress(ShardError):
                    agree(self._channel, f"say that it cannot follow under Join: {error!r}")

    def _repeat(self, request: _Request) -> bool:
        parameters = {}
        for key, own in _parameters_by_unit().items():
            for parameter in own if key in request.without_gradient else ():
                parameters[parameter.store, parameter.window] = parameter.sharded
                gradient = parameter.sharded.grad
                # As under DDP, what this rank has added up under `no_sync()` no longer counts.
                is_own = isinstance(gradient, Sharded) and gradient._store.role is Role.OWN_GRADIENT
                if is_own or parameter.number in request.without_gradient[key]:
                    parameter.sharded.grad = None
        lacked = None
        try:
            (function, *args), kwargs = replace(
                _NAMES, lambda name: name.find(self, parameters), request.call, request.kwargs
            )
        except LookupError as error:
            lacked = error.args[0]
        self._require_followed(lacked)
        if function is not None:
            is_write = isinstance(function, internals.Op)
            with torch.no_grad(), Section() if is_write else contextlib.nullcontext():
                if is_write:
                    sections.note_meeting()
                function(*args, **kwargs)
        return function is not None

    def _raise_any_error(self) -> None:
        if (error := self._error) is not None:
            self._begin_anew()
            raise error


def _parameters_by_unit() -> dict[int, list[UnitParameter]]:
    units = list(registry.units.items())
    return {
        key: unit.plan().parameters
        for key, unit in units
        if isinstance(unit, Unit) and not unit.is_removed
    }


# Picklable names for the arguments of a call. On a joined rank, `find` returns the argument.


class _ShardedName(NamedTuple):
    number: int | None
    window: Window
    name: str

    def find(self, joining: Joining, parameters: dict[Any, Tensor]) -> Tensor:
        if not isinstance(store := joining._channel.registry.owner(self.number or 0), Storage):
            raise LookupError(self.name)
        place = store, self.window
        return parameters[place] if place in parameters else sharded(*place)


class _Values(NamedTuple):
    values: Any
    dtype: torch.dtype
    device_type: str

    def find(self, *_: object) -> Tensor:
        device = groups.local_device(self.device_type)
        return torch.tensor(self.values, dtype=self.dtype, device=device)


class _OperatorName(NamedTuple):
    name: str

    def find(self, *_: object) -> Any:
        return operator.attrgetter(self.name)(torch.ops)


class _Step(NamedTuple):
    """An optimizer, with the options that a scheduler may have changed."""

    key: tuple[Any, ...]
    # The options of each group, and last the attributes that `GradScaler` has set.
    options: list[Any]

    def find(self, joining: Joining, _: object) -> Any:
        if sum(_key_of(optimizer) == self.key for optimizer in joining._optimizers()) > 1:
            gc.collect()  # the script may have dropped one that is not yet freed
        found = next((o for o in joining._optimizers() if _key_of(o) == self.key), None)
        if found is None:
            raise LookupError(f"an optimizer of class {self.key[0]} in that state")
        find = operator.methodcaller("find", joining, {})
        return functools.partial(
            _step, found, [replace(_NAMES, find, (), o)[1] for o in self.options]
        )


def _step(optimizer: Optimizer, options: list[dict[str, Any]]) -> None:
    """Step the shards with the active ranks' options, leaving ours and plain parameters as is."""
    tables = [*optimizer.param_groups, vars(optimizer)]
    with contextlib.ExitStack() as undo:
        for table, given in zip(tables, options, strict=True):
            for name in given.keys() - table.keys():
                undo.callback(table.pop, name)
            undo.callback(table.update, {name: table[name] for name in given.keys() & table.keys()})
            table.update(given)
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if not isinstance(parameter, Sharded):
                undo.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
        optimizer.step()


_TO_NAME = Tensor, internals.Op, Optimizer
_NAMES = _ShardedName, _Values, _OperatorName, _Step


def _name(value: Any) -> Any:
    if isinstance(value, Sharded):
        store = value._store
        if store.is_resident and len(store.sharding.ranks) == 1:
            return _name(store.view(value._window))
        store.settle()
        return _ShardedName(None if store.private else store.number, value._window, store.name)
    if isinstance(value, Tensor):
        return _Values(value.tolist(), value.dtype, value.device.type)
    if isinstance(value, Optimizer):
        from_scaler = {
            name: vars(value)[name] for name in _SCALER_ATTRIBUTES if name in vars(value)
        }
        options = ({k: v for k, v in g.items() if k != "params"} for g in value.param_groups)
        return _Step(
            _key_of(value),
            [replace(Tensor, _name, (), o)[1] for o in (*options, from_scaler)],
        )
    return _OperatorName(str(value))


def _key_of(optimizer: Optimizer) -> tuple[Any, ...]:
    """Identifies an optimizer on all ranks, by its class, defaults, parameters and state."""
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    digests = (p._store.digest for p in parameters if isinstance(p, Sharded))
    state = (t for own in optimizer.state.values() if isinstance(own, dict) for t in own.values())
    stores = [tensor._store for tensor in state if isinstance(tensor, Sharded)]
    return (
        type(optimizer).__name__,
        repr([value for value in optimizer.defaults.values() if isinstance(value, int | float)]),
        hash(tuple((digest.lineage, digest.twin) for digest in digests)),
        hash(frozenset(store.digest.identity for store in stores)),
    )
