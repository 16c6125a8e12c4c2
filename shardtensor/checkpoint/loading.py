"""A load: pairing names, reading all that needs new memory, and only then writing to the model."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardtensor.checkpoint import background, finding, optimizers, parts, saving, together, values
from shardtensor.checkpoint.fetching import Fetcher, Likeness
from shardtensor.checkpoint.locations import Folder
from shardtensor.checkpoint.names import Item, items_of
from shardtensor.checkpoint.reader import Saved
from shardtensor.checkpoint.values import KeyPath
from shardtensor.comm import world
from shardtensor.construct.names import without_wrappers
from shardtensor.errors import CheckpointError
from shardtensor.tensor import queue

_UNCHANGED = "Nothing has been changed."
_CHANGED = "The model may be partly overwritten, so load another checkpoint."
_MOST_LISTED = 5


@queue.together()
def load(
    stages: list[nn.Module],
    folder: Folder,
    chosen: list[Optimizer],
    strict: bool,
    *,
    with_weights: bool = True,
) -> Any:
    background.wait()
    action = f"load {folder}"
    contents = finding.on_all_ranks(folder, action, _UNCHANGED)
    with together.on_all_ranks(action, _UNCHANGED):
        saved = Saved(folder, contents)
        del contents  # they grow with the number of ranks
        if world.rank() == 0:
            saved.check_files()
        fetcher = Fetcher(saved)
        model = _Model(fetcher, items_of(stages) if with_weights else [])
        state = _Optimizers(fetcher, optimizers.name(stages, chosen), model, strict)
    own: dict[str, Iterable[Any]] = {
        "weights": model.paths,
        "absent weights": model.absent,
        "optimized": state.members,
    }
    seen = together.merge(action, {key: dict.fromkeys(own[key]) for key in own}, together.unions)
    with together.on_all_ranks(action, _UNCHANGED, is_slow=True):
        if with_weights and not seen["weights"] and seen["absent weights"]:
            raise CheckpointError(
                f"the keys differ. The checkpoint lacks {_listed(seen['absent weights'])}. It "
                "belongs to another model."
            )
        passed_over = _unpaired(seen, model if with_weights else None, state, strict)
        found, extra = fetcher.fetch({**model.wanted, **state.wanted}), _extra(fetcher)
        passed_over += _foreign(fetcher, strict) + _partial(extra)
    with together.on_all_ranks(action, _CHANGED, is_slow=True):
        saved.read_tensors((key, parts.to_fill(key, tensor)) for key, tensor in model.in_place)
    with together.on_all_ranks(action, _CHANGED):
        model.fill(found)
        state.fill(found, stages)
    _report(folder, passed_over)
    return extra


@queue.together()
def read(folder: Folder, like: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The weights, the other nested state and `extra`, in new memory, for another library to load.

    A tensor is laid out like the one in `like` whose name its own ends with.
    """

    def likeness(key: str) -> Tensor | None:
        endings = (key.split(".", steps)[-1] for steps in range(key.count(".") + 1))
        return next((like[name] for name in endings if isinstance(like.get(name), Tensor)), None)

    background.wait()
    contents = finding.on_all_ranks(folder, f"load {folder}", _UNCHANGED)
    with together.on_all_ranks(f"load {folder}", _UNCHANGED, is_slow=True):
        fetcher = Fetcher(saved := Saved(folder, contents))
        roots = saved.model_names(like), saved.names(saving.OTHERS)
        found = fetcher.fetch({path: likeness for root in roots for path in root.values()})
        extra, passed_over = _extra(fetcher), _foreign(fetcher, strict=True)
    _report(folder, passed_over)
    weights, others = ({name: found[path] for name, path in root.items()} for root in roots)
    return weights, others, extra


def _extra(fetcher: Fetcher) -> Any:
    if not fetcher.saved.tensor("extra"):
        return None
    (packed,) = fetcher.fetch({("extra",): None}).values()
    return values.unpack(packed.numpy().tobytes())


def _partial(extra: Any) -> list[str]:
    """Earlier releases accepted a DTensor in `extra`."""
    if not any(isinstance(leaf, DTensor) for leaf in values.leaves(extra)):
        return []
    return ["Of each DTensor in `extra`, only the first rank's part was saved."]


def _report(folder: Folder, passed_over: list[str]) -> None:
    if passed_over:
        warnings.warn(f"{folder} was not loaded in full. {' '.join(passed_over)}", stacklevel=4)


class _Model:
    def __init__(self, fetcher: Fetcher, items: list[Item]) -> None:
        saved = fetcher.saved
        raw = {without_wrappers(item.key) for item in items} if not saved.notes else set()
        self.saved = saved.model_names({item.name for item in items} | raw)
        if not saved.notes and not any(item.name in self.saved for item in items):
            self.saved = _without_ddp(self.saved)
        self._items = [item for item in items if item.name in self.saved]
        self.paths = {item.name: self.saved[item.name] for item in self._items}
        self.absent = [item.name for item in items if item.name not in self.saved]
        # Tensors to overwrite, with their entries; and the values that come in new memory.
        self.in_place: list[tuple[str, Tensor]] = []
        self.wanted: dict[KeyPath, Likeness | None] = {}
        self.saved_dtypes = {}
        outlines = fetcher.outlines(list(self.paths.values()))
        for item in self._items:
            path, value = self.paths[item.name], item.value
            key = outlines[path] if isinstance(outlines[path], str) else ""
            is_lazy = nn.parameter.is_lazy(value)
            if not item.is_extra_state and not is_lazy and parts.is_dense(value):
                key = fetcher.key_for(key, value, path)
                if (entry := saved.tensor(key)) and entry.size == value.shape:
                    parts.check(item.name, value)
                    self.in_place.append((key, value))
                    self.saved_dtypes[item.name] = entry.properties.dtype
                    continue
                if not (entry and _may_resize(item)):
                    raise CheckpointError(
                        f"{item.name} has shape {tuple(value.shape)} in the model and "
                        f"{entry and tuple(entry.size)} in the checkpoint. Build the model as it "
                        "was saved."
                    )
            self.wanted[path] = None if is_lazy else _tensors_in(value, path).get

    def fill(self, found: dict[KeyPath, Any]) -> None:
        """Hooks may have put copies in the state dict, and have work to do after loading."""
        for stage in dict.fromkeys(item.stage for item in self._items):
            own = (item for item in self._items if item.stage is stage and not item.is_part)
            state = {item.key: found.get(self.paths[item.name], item.value) for item in own}
            stage.load_state_dict(state, strict=False)


class _Optimizers:
    def __init__(
        self, fetcher: Fetcher, named: list[optimizers.Named], model: _Model, strict: bool
    ) -> None:
        self._named, self._dtypes = named, model.saved_dtypes
        self.members = {member for entry in named for member in entry.parameters}
        self.saved_members: set[str] = set()
        self.others: dict[str, KeyPath] = {}
        self.wanted: dict[KeyPath, Likeness | None] = {}
        if not named:
            return
        saved = fetcher.saved
        root = saved.optimizer_root()
        places = saved.names((*root, "param_groups"))
        groups = list(fetcher.fetch({places[at]: None for at in sorted(places, key=int)}).values())
        names = {n: n for group in groups for n in map(without_wrappers, group.get("params", ()))}
        self._states = saved.names((*root, "state"))
        if not saved.notes and self.members.isdisjoint(names):
            names, self._states = _without_ddp(names), _without_ddp(self._states)
        renamed = {old: new for new, old in names.items()}
        for group in groups:
            group["params"] = [renamed[without_wrappers(n)] for n in group.get("params", ())]
        self.saved_members = set(names)
        self._groups = [optimizers.match_groups(entry, groups, strict) for entry in named]
        self.others = saved.names((*root, "others")) if saved.notes else {}
        for position, entry in enumerate(named):
            for member, likeness in optimizers.likenesses(entry, saved).items():
                if path := self._states.get(member):
                    self.wanted[path] = likeness
            if path := self.others.pop(str(position), None):
                self.wanted[path] = optimizers.likeness_of_rest(entry, saved)
        self._root = root
        if saved.names(saving.random_path()):
            self.wanted[saving.random_path()] = None

    def fill(self, found: dict[KeyPath, Any], stages: list[nn.Module]) -> None:
        for position, entry in enumerate(self._named):
            states = {m: found[self._states[m]] for m in entry.parameters if m in self._states}
            exact = {m for m, p in entry.parameters.items() if self._dtypes.get(m) == p.dtype}
            rest = found.get((*self._root, "others", str(position)))
            optimizers.fill(entry, states, self._groups[position], rest, exact)
        states = found.get(saving.random_path(), {})
        for generator in saving.generators_of(stages):
            if generator.device.type in states:
                generator.set_state(states[generator.device.type])


def _unpaired(
    seen: dict[str, Any], model: _Model | None, state: _Optimizers, strict: bool
) -> list[str]:
    """Sentences on what only the checkpoint has, or only the ranks. If `strict`, they raise."""
    optimized = seen["optimized"] if state.members else {}
    surplus = {
        "The model lacks": [n for n in model.saved if n not in seen["weights"]] if model else [],
        "No optimizer has": sorted(state.saved_members.difference(optimized)),
        "There is no taker for the state of optimizer": list(state.others),
    }
    absent = {
        "The checkpoint lacks": seen["absent weights"],
        "The checkpoint has no optimizer state for": [
            n for n in optimized if n not in state.saved_members
        ],
    }
    sentences = [f"{side} {_listed(names)}." for side, names in (absent | surplus).items() if names]
    if strict and sentences:
        remedy = "Build the model and the optimizers as they were saved"
        if not any(surplus.values()):
            remedy += ", or pass strict=False to leave those as they are"
        raise CheckpointError(f"the keys differ. {' '.join(sentences)} {remedy}.")
    return sentences


def _foreign(fetcher: Fetcher, strict: bool) -> list[str]:
    """Like `_unpaired`, for values that differed between meshes which are not those of today."""
    if not fetcher.foreign:
        return []
    ranks, weights = (fetcher.saved.notes[key] for key in ("ranks", "differing_parameters"))
    paths = fetcher.foreign.values()
    trained = [path for path in paths if path[-1] in weights or path[0] == "optimizer"]
    if strict and trained:
        raise CheckpointError(
            f"its ranks had different values of {_listed(str(p[-1]) for p in trained)}. Load it on "
            f"{ranks} ranks, with the meshes that it was saved from."
        )
    return [
        f"Its {ranks} ranks had different values of {_listed(str(p[-1]) for p in paths)}, and "
        "these are now those of the first."
    ]


def _without_ddp(names: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 kept the step that DDP adds."""
    return {name.removeprefix("module."): value for name, value in names.items()}


def _may_resize(item: Item) -> bool:
    """Whether this is a buffer of a module with its own way to load, as an observer has."""
    owner, _, name = item.key.rpartition(".")
    try:
        module = item.stage.get_submodule(owner)
    except AttributeError:
        return False
    is_buffer = name in dict(module.named_buffers(recurse=False))
    return is_buffer and type(module)._load_from_state_dict is not nn.Module._load_from_state_dict


def _tensors_in(value: Any, path: KeyPath) -> dict[str, Tensor]:
    found: dict[str, Any] = {}

    def add(at: KeyPath, leaf: Any) -> str:
        if isinstance(leaf, Tensor):
            found[values.key_of(at)] = leaf
        return ""

    values.flatten(value, path, add)
    return found


def _listed(names: Iterable[str]) -> str:
    listed = list(dict.fromkeys(names))
    more = len(listed) - _MOST_LISTED
    return ", ".join(listed[:_MOST_LISTED]) + f" and {more} more" * (more > 0)
