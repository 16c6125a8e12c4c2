"""The collective side of `WholeTensorOptimizer`: what the ranks of one mesh do in a step or load.

Each parameter is stepped on one rank, its owner, by an `Instance` of the user's optimizer class.
See [Note: owners] in __init__.py.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardtensor import layout
from shardtensor.comm import trace
from shardtensor.comm.agreement import agree
from shardtensor.comm.sharding import Sharding
from shardtensor.errors import ShardError
from shardtensor.optim.owned import batches
from shardtensor.optim.owned.instance import Group, Instance, State
from shardtensor.optim.owned.state import Form, Owner, Packed, pack
from shardtensor.tensor import digest, gradients
from shardtensor.tensor.base import Sharded, sharded
from shardtensor.tensor.operands import digest_of
from shardtensor.tensor.queue import together

_OP = "WholeTensorOptimizer"


class Job:
    """One parameter in one step or load."""

    def __init__(
        self, parameter: Any, settings: Group, state: State, instance: Callable[[], Instance]
    ) -> None:
        self.parameter, self.settings, self.state = parameter, settings, state
        # Only the owner calls this.
        self.instance = instance
        # The settings that the instance has changed.
        self.changes: Group = {}


class _Report(NamedTuple):
    """What an owner tells the other ranks about one job."""

    changes: Group
    # The new state, or None if the old tensors were only updated in place. Each tensor is given as
    # the position of an old one, or as the `Form` of a new one.
    state: Packed | None = None
    failure: str | None = None


class Team:
    """The ranks of one mesh, and which of them owns each of its parameters."""

    def __init__(self, sharding: Sharding) -> None:
        # The mesh flattened to one dimension, since under HSDP a rank of any replica may be an
        # owner.
        members = sharding.members
        self.row = Sharding(members, len(members), 1, sharding.mesh, sharding.shard_dim or 0)
        self.owners: dict[Tensor, Owner] = {}
        # The work of each rank, for frozen and for trained parameters. They are balanced
        # separately, so that no rank ends up with only frozen ones.
        self._loads = [batches.no_loads(len(members)) for _ in range(2)]
        # The layouts of the last step's parameters, and their batches.
        self._planned: tuple[list[Any], list[tuple[list[int], batches.Route]]] = [], []

    def enrol(self, parameters: list[Sharded]) -> None:
        """Choose an owner for each parameter that has none yet."""
        new = [parameter for parameter in parameters if parameter not in self.owners]
        for parameter in sorted(new, key=lambda p: -batches.cost_of(p.shape)):
            index = batches.choose_owner(self._loads[parameter.requires_grad], parameter.shape)
            self.owners[parameter] = Owner(parameter, self.row, index)

    def settle(self, parameter: Tensor, state: State) -> Packed:
        """Move to the owner any tensors of `state` that a load or the user has put elsewhere."""
        packed = pack(state)
        held = Packed(packed.outline, list(map(self.owners[parameter].take, packed.tensors)))
        if any(old is not new for old, new in zip(packed.tensors, held.tensors, strict=True)):
            state.update(held.unpack())
        return held

    @together()
    def load(self, jobs: list[Job]) -> None:
        with _Exchange(self, jobs, "load the optimizer state of", []) as exchange:
            for position in exchange.own:
                exchange.run(position, Instance.load)

    def step(self, jobs: list[Job], returns_gradients: bool) -> None:
        if self.row.queue is not None:
            self.row.queue.is_together()  # synchronise for the step before any read
        found = {i: g for i, job in enumerate(jobs) if (g := job.parameter.grad) is not None}
        stores = [g._store for g in found.values() if isinstance(g, Sharded)]
        with _Exchange(self, jobs, "step", stores, hash((returns_gradients, *found))) as exchange:
            for position in exchange.own:
                if position not in found:  # no gradient, but its instance may count steps
                    exchange.run(position, Instance.step)
            for positions, route in self._plan(jobs, list(found)):
                _update(
                    exchange, positions, route, [found[i] for i in positions], returns_gradients
                )

    def _plan(self, jobs: list[Job], active: list[int]) -> list[tuple[list[int], batches.Route]]:
        """Split the `active` jobs into batches. The result is cached until a layout changes."""
        parameters = {i: jobs[i].parameter for i in active}
        key = [
            (i, id(p), id(p._store), p._store.form, p._window.key, p.device)
            for i, p in parameters.items()
        ]
        if key == self._planned[0]:
            return self._planned[1]
        # Parameters that share a storage take turns, so that each sees the other's update.
        turns: collections.Counter[Any] = collections.Counter()
        kinds: dict[Any, list[int]] = collections.defaultdict(list)
        for i, p in parameters.items():
            kinds[turns[p._store], p._store.sharding.key, p.dtype, p.device].append(i)
            turns[p._store] += 1
        plan = []
        for kind in sorted(kinds, key=lambda kind: kind[0]):
            # All ranks wait for a batch's slowest owner, so batch tensors of similar cost.
            alike = sorted(kinds[kind], key=lambda i: -batches.cost_of(parameters[i].shape))
            ranks = [self.owners[parameters[i]].rank for i in alike]
            for batch in batches.split(ranks, [parameters[i]._window.nbytes for i in alike]):
                members = [parameters[alike[n]] for n in batch]
                cuts = [_layout(parameter)[1] for parameter in members]
                route = batches.Route(members[0]._store.sharding, cuts, [ranks[n] for n in batch])
                plan.append(([alike[n] for n in batch], route))
        self._planned = key, plan
        return plan


class _Exchange:
    """The span of a step or load in which the owners work on the state's memory directly.

    At the start, the ranks check that they agree on the tensors and owners. At the end, each owner
    tells the others what has changed.
    """

    def __init__(
        self, team: Team, jobs: list[Job], action: str, reads: list[Any], identity: int = 0
    ) -> None:
        self.jobs, self._action, self._channel = jobs, action, team.row.channel()
        self._owners = [team.owners[job.parameter] for job in jobs]
        self.own = [i for i, owner in enumerate(self._owners) if owner.is_here]
        self._states = [team.settle(job.parameter, job.state) for job in jobs]
        self._reports: dict[int, _Report] = {}
        # The plain tensors of each new state. Only its owner has them.
        self._results: dict[int, list[Tensor]] = {}
        self._error: Exception | None = None
        stores = [job.parameter._store for job in jobs] + reads
        stores += [tensor._store for state in self._states for tensor in state.tensors]
        identity = hash((identity, *(owner.index for owner in self._owners)))
        agree(self._channel, action, stores, identity=identity)

    def __enter__(self) -> "_Exchange":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self._publish()

    def run(self, position: int, call: Callable[[Instance, Group, State], Any]) -> None:
        """Call a job's instance on its owner. An error is raised on all ranks, by `_publish`."""
        job, (outline, held) = self.jobs[position], self._states[position]
        lent = [tensor._store.view(tensor._window) for tensor in held]
        try:
            changes, state = call(job.instance(), job.settings, Packed(outline, lent).unpack())
            new = pack(state)
        except Exception as error:
            self._error = self._error or error
            self._reports[position] = _Report({}, failure=f"{type(error).__name__}: {error}")
            return
        # Match new tensors to old ones by memory, not by `id`: an instance may have assigned
        # `.data`.
        old = {_place_of(tensor._store.view(tensor._window)): n for n, tensor in enumerate(held)}
        sources = [old[at] if (at := _place_of(t)) in old else Form.of(t) for t in new.tensors]
        if (new.outline, sources) != (outline, list(range(len(held)))):
            self._results[position] = new.tensors
            self._reports[position] = _Report(changes, Packed(new.outline, sources))
        elif changes:
            self._reports[position] = _Report(changes)

    def _publish(self) -> None:
        for tensor in (tensor for state in self._states for tensor in state.tensors):
            tensor._store.record(_OP, tensor._window, 0)
            torch.autograd.graph.increment_version(tensor)
        action = f"finish the call to {self._action} the parameters"
        reports = agree(self._channel, action, (), self._reports, merge=lambda a, b: a | b)
        for position, report in sorted(reports.items()):
            job, owner, held = self.jobs[position], self._owners[position], self._states[position]
            job.changes = report.changes
            if report.state is not None:
                outline, sources = report.state
                plain: list[Any] = self._results.get(position) or [None] * len(sources)
                tensors = [
                    owner.make(source, values) if isinstance(source, Form) else held.tensors[source]
                    for source, values in zip(sources, plain, strict=True)
                ]
                job.state.clear()
                job.state.update(Packed(outline, tensors).unpack())
        for position, report in sorted(reports.items()):
            if report.failure:
                raise ShardError(
                    f"Rank {self._owners[position].rank} failed to {self._action} "
                    f"{self.jobs[position].parameter._store.name}, which it owns.\n"
                    f"  {report.failure}\nThat rank's log has the traceback. The other parameters "
                    "have been changed, so go on from a checkpoint."
                ) from self._error


def _update(
    exchange: _Exchange,
    positions: list[int],
    route: batches.Route,
    given: list[Tensor],
    returns_gradients: bool,
) -> None:
    """Gather one batch on its owners, step it and scatter it back. `given` are its gradients."""
    jobs = [exchange.jobs[position] for position in positions]
    parameters = [job.parameter for job in jobs]
    sources = [list(map(_flat, parameters, tensors)) for tensors in (parameters, given)]
    digests = [
        digest_of([weights, gradient, *filter(_is_number, job.settings.values())])
        for job, weights, gradient in zip(jobs, *sources, strict=True)
    ]
    wholes = []
    for tensors in sources:
        _record("gather", tensors)
        parts = [tensor._store.read(can_wait=False) for tensor in tensors]
        wholes.append(route.collect(parts))

    def step(n: int, instance: Instance, settings: Group, state: State) -> tuple[Group, State]:
        window = _layout(parameters[route.own[n]])[0]
        weights, gradient = (layout.view_in(window, flats[n]) for flats in wholes)
        weights, changes, state = instance.step_on(weights, gradient, settings, state)
        wholes[0][n] = gradients.flatten(weights, window)
        return changes, state

    for n, i in enumerate(route.own):
        exchange.run(positions[i], functools.partial(step, n))

    for targets, flats in [*zip((parameters, given), wholes, strict=True)][: 1 + returns_gradients]:
        _record("scatter", targets)
        results = list(map(_like, parameters, route.spread(flats, parts[0])))
        for result, inputs in zip(results, digests, strict=True):
            result._store.record(_OP, result._window, inputs, replaces=True)
        torch._foreach_copy_(targets, results)


def _layout(parameter: Sharded) -> tuple[layout.Window, layout.Cuts]:
    """The layout of a dense copy of the parameter, in which it and its gradient are sent."""
    return gradients.layout_for(parameter._window, parameter._store.cuts, parameter._store.dtype)


def _like(parameter: Sharded, part: Tensor | None = None) -> Any:
    (window, cuts), store = _layout(parameter), parameter._store
    return sharded(
        store.derive(cuts, window.dtype, store.device, digest.of_name(_OP), part), window
    )


def _flat(parameter: Sharded, tensor: Tensor) -> Sharded:
    """`tensor`, the parameter or its gradient, in the `_layout`. It rarely needs a copy."""
    if isinstance(tensor, Sharded) and (store := tensor._store).whole is None:
        is_alike = store.sharding.matches(parameter._store.sharding) and store.dtype == tensor.dtype
        if is_alike and (tensor._window, store.cuts) == _layout(parameter):
            return tensor
    return _like(parameter).copy_(tensor.to_dense())


def _is_number(setting: Any) -> bool:
    """Whether the ranks can compare a setting. Other objects' reprs may contain addresses."""
    if isinstance(setting, list | tuple):
        return all(map(_is_number, setting))
    return isinstance(setting, int | float) or (isinstance(setting, Tensor) and setting.is_cpu)


def _place_of(plain: Tensor) -> tuple[Any, ...]:
    return plain.data_ptr(), plain.device, plain.dtype, plain.shape, plain.stride()


def _record(kind: trace.Kind, tensors: list[Any]) -> None:
    for tensor in tensors if trace.is_on() else ():
        if isinstance(tensor, Sharded):
            trace.record(kind, _OP, tensor._store.name, tensor._window.nbytes)
