"""`WholeTensorOptimizer`, the `torch.optim.Optimizer` that the user sees.

Each sharded parameter is stepped on one rank, its owner, by an instance of the user's class. A
`Team` does this for the parameters of one mesh. See [Note: owners] in __init__.py.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardtensor import internals, layout
from shardtensor.comm import joined
from shardtensor.errors import UsageError
from shardtensor.optim.owned import trial
from shardtensor.optim.owned.instance import Group, Instance, blank, names_in, settings_of
from shardtensor.optim.owned.state import Owner
from shardtensor.optim.owned.team import Job, Team
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.queue import together


class WholeTensorOptimizer(Optimizer):
    """Runs `optimizer_class(params, **defaults)` on whole tensors, each on one rank.

    It is for optimizers that need whole matrices, such as Muon, Shampoo and SOAP. The computation
    and the state are divided among the ranks, and the result is the same as that of
    `optimizer_class` on unsharded parameters. A class that does not treat each tensor separately
    raises `UnsupportedError`. All ranks must call `step()` and `load_state_dict()`.
    """

    # Tells `follow` in construct/optimizer_state.py not to reshard this optimizer's state.
    _places_its_own_state = True

    def __init__(
        self, params: Any, optimizer_class: Callable[..., Optimizer], **defaults: Any
    ) -> None:
        if not callable(optimizer_class):
            raise UsageError(
                f"optimizer_class must be a class of optimizers, not {optimizer_class!r}."
            )
        self._make = functools.partial(optimizer_class, **defaults)
        self._name = getattr(self._make.func, "__name__", "this optimizer")
        # Each group's settings as the user gave them, which is how the constructor expects them.
        self._given: list[Group] = []
        self._teams: dict[Any, Team] = {}
        # Each parameter's instance, with the `_key_of` that the parameter had when it was made.
        self._instances: dict[Tensor, tuple[Any, Instance]] = {}
        # The `_key_of` of each parameter at the last step.
        self._stepped: dict[Tensor, Any] = {}
        self._is_made = False
        super().__init__(params, {})
        self.defaults.update(self._admit(0, is_late=False).defaults)
        self._is_made = True

    def add_param_group(self, param_group: Group) -> None:
        given, self.defaults = self.defaults, {}  # the class fills them in, in `_admit`
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = given
        position = len(self.param_groups) - 1
        self._given[position:] = [settings_of(param_group)]
        try:
            if len(set(param_group["params"])) < len(param_group["params"]):
                raise UsageError("A parameter is in this group twice. List a tied one only once.")
            if self._is_made:
                self._admit(position, is_late=bool(self._stepped))
        except Exception:
            del self.param_groups[position], self._given[position]
            raise

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. A `closure` is called once, beforehand."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        keys = {p: _key_of(p) for group in self.param_groups for p in group["params"]}
        if self._stepped and not keys.items() <= self._stepped.items():
            self._run_trial(is_late=True)
        self._stepped = keys
        with joined.repeating(self):
            self._run(lambda team, jobs: team.step(jobs, self._writes_gradients), Instance.step)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict of this class or of `optimizer_class`. Each rank stores its share."""
        states: list[Any] = []

        # Hide the state from torch, which would cast all of it and move it to the device, on every
        # rank.
        def withhold(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            numbers = (number for group in given["param_groups"] for number in group["params"])
            states.extend(given["state"].get(number, {}) for number in numbers)
            return {**given, "state": {}}

        def hand_to_owners(_: Optimizer) -> None:
            parameters = (p for group in self.param_groups for p in group["params"])
            self.state.update(zip(parameters, map(dict, states), strict=True))
            self._run(Team.load, Instance.load)

        with (
            self.register_load_state_dict_pre_hook(withhold),
            self.register_load_state_dict_post_hook(hand_to_owners, prepend=True),
        ):
            super().load_state_dict(state_dict)
        with torch.no_grad(), together():  # other hooks may have put whole tensors back
            for team, parameters in self._by_team():
                for parameter in parameters:
                    team.settle(parameter, self.state.get(parameter, {}))

    def __getstate__(self) -> dict[str, Any]:
        pickled = "_make", "_name", "_given", "_is_made", "_writes_gradients"
        fresh: dict[str, Any] = {"_teams": {}, "_instances": {}, "_stepped": {}}
        return {**super().__getstate__(), **{name: vars(self)[name] for name in pickled}, **fresh}

    def _owners(self) -> dict[Tensor, Owner]:
        """Each parameter's owner, so that a checkpoint's state is read on that rank only."""
        return {p: team.owners[p] for team, parameters in self._by_team() for p in parameters}

    def _admit(self, first: int, is_late: bool) -> Optimizer:
        """Let the user's class validate the groups from `first` on, and fill in their defaults."""
        groups = self.param_groups[first:]
        miniature = trial.miniature(self._make, self._given[first:], groups)
        self._run_trial(is_late)
        for group, completed in zip(groups, miniature.param_groups, strict=True):
            group.update({**settings_of(completed), **group})
        return miniature

    def _run_trial(self, is_late: bool) -> None:
        """Raise unless the user's class treats each tensor separately. See trial.py."""
        given = list(map(self._given_for, range(len(self.param_groups))))
        arguments = self._make, self._name, given, self.param_groups, is_late
        self._writes_gradients = trial.check(*arguments)

    def _given_for(self, position: int) -> Group:
        is_known = position < len(self._given)  # false if the script appended to `param_groups`
        return self._given[position] if is_known else settings_of(self.param_groups[position])

    def _by_team(self) -> Iterator[tuple[Team, list[Sharded]]]:
        """The sharded parameters of each mesh that this rank is in, in one order on all ranks.

        This is worked out on each call, since a script may shard its model after making the
        optimizer.
        """
        found: dict[Any, list[Sharded]] = {}
        for parameter in (p for group in self.param_groups for p in group["params"]):
            if isinstance(parameter, Sharded) and parameter._store.sharding.index is not None:
                found.setdefault(parameter._store.sharding.members, []).append(parameter)
        for members in sorted(found, key=hash):
            if members not in self._teams:
                self._teams[members] = Team(found[members][0]._store.sharding)
            self._teams[members].enrol(found[members])
            yield self._teams[members], found[members]

    def _run(self, on_team: Callable[[Team, list[Job]], None], locally: Callable[..., Any]) -> None:
        """Step or load every parameter: sharded ones through their team, and plain ones locally."""
        jobs: dict[Tensor, Job] = {}
        for position, group in enumerate(self.param_groups):
            settings = settings_of(group)
            for parameter, name in zip(group["params"], names_in(group), strict=True):
                instance = functools.partial(self._instance, parameter, position, name)
                jobs[parameter] = Job(parameter, settings, self.state[parameter], instance)
        try:
            with torch.no_grad(), internals.without_subclass_functions():
                for team, parameters in self._by_team():
                    on_team(team, [jobs[parameter] for parameter in parameters])
            for parameter, job in jobs.items():
                if not isinstance(parameter, Sharded):
                    job.changes, job.state = locally(job.instance(), job.settings, job.state)
        finally:
            for parameter, job in jobs.items():
                self.state[parameter] = job.state
                if not job.state:
                    del self.state[parameter]
        for group in self.param_groups:
            changes: Group = {}
            for parameter in group["params"]:
                for key, value in jobs[parameter].changes.items():
                    if changes.setdefault(key, value) != value:
                        raise trial.refusal(self._name, f"sets its group's {key!r} by tensor")
            group.update(changes)

    def _instance(self, parameter: Tensor, position: int, name: str | None) -> Instance:
        key = _key_of(parameter)
        if parameter not in self._instances or self._instances[parameter][0] != key:
            own = parameter
            if isinstance(parameter, Sharded):
                own = blank(parameter, layout.compact(parameter._window, parameter.dtype))
            instance = Instance(self._make, self._given_for(position), own, name)
            if own is not parameter:
                instance.drop_values()
            self._instances[parameter] = key, instance
        return self._instances[parameter][1]


def _key_of(parameter: Tensor) -> Any:
    """The layout that an instance is made for. If `model.to()` changes it, a new one is made."""
    if not isinstance(parameter, Sharded):
        return None
    return parameter._window, parameter.device, parameter._store.sharding.members
