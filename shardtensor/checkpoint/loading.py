"""A load: match the names, read all that needs new memory, and only then write to the model."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardtensor.checkpoint import background, finding, optimizers, parts, saving, together, values
from shardtensor.checkpoint.fetching import Fetcher, TemplateFor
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
        del contents  # the metadata grows with the number of ranks
        if world.rank() == 0:
            saved.check_files()
        fetcher = Fetcher(saved)
        model = _Model(fetcher, items_of(stages) if with_weights else [])
        state = _Optimizers(fetcher, optimizers.name(stages, chosen), model, strict)
    own: dict[str, Iterable[Any]] = {
        "weights": model.paths,
        "absent weights": model.absent,
        "optimized": state.fqns,
    }
    seen = together.merge(action, {key: dict.fromkeys(own[key]) for key in own}, together.unions)
    with together.on_all_ranks(action, _UNCHANGED, is_slow=True):
        if with_weights and not seen["weights"] and seen["absent weights"]:
            raise CheckpointError(
                f"the keys differ. The checkpoint lacks {_listed(seen['absent weights'])}. It "
                "belongs to another model, or has no weights."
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

    A tensor is sharded like the one in `like` whose name is a suffix of its key.
    """

    def template_for(key: str) -> Tensor | None:
        endings = (key.split(".", steps)[-1] for steps in range(key.count(".") + 1))
        return next((like[name] for name in endings if isinstance(like.get(name), Tensor)), None)

    background.wait()
    contents = finding.on_all_ranks(folder, f"load {folder}", _UNCHANGED)
    with together.on_all_ranks(f"load {folder}", _UNCHANGED, is_slow=True):
        fetcher = Fetcher(saved := Saved(folder, contents))
        roots = saved.model_names(like), saved.names(saving.OTHERS)
        found = fetcher.fetch({path: template_for for root in roots for path in root.values()})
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
    """A warning if `extra` holds a DTensor, which earlier releases saved only a part of."""
    if not any(isinstance(leaf, DTensor) for leaf in values.leaves(extra)):
        return []
    return ["Of each DTensor in `extra`, only the first rank's part was saved."]


def _report(folder: Folder, passed_over: list[str]) -> None:
    if passed_over:
        warnings.warn(f"{folder} was not loaded in full. {' '.join(passed_over)}", stacklevel=4)


class _Model:
    """Matches the entries of the model's state dict to those of the checkpoint."""

    def __init__(self, fetcher: Fetcher, items: list[Item]) -> None:
        saved = fetcher.saved
        raw = {without_wrappers(item.key) for item in items} if not saved.notes else set()
        self.saved = saved.model_names({item.name for item in items} | raw)
        if not saved.notes and not any(item.name in self.saved for item in items):
            self.saved = _without_ddp(self.saved)
        self._items = [item for item in items if item.name in self.saved]
        self.paths = {item.name: self.saved[item.name] for item in self._items}
        self.absent = [item.name for item in items if item.name not in self.saved]
        # The tensors to overwrite, each with its key in the checkpoint.
        self.in_place: list[tuple[str, Tensor]] = []
        # The other values, which are read into new memory.
        self.wanted: dict[KeyPath, TemplateFor | None] = {}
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
        """Call `load_state_dict`, even for the tensors that were read in place.

        A state-dict hook may have handed out copies, and load hooks expect to run.
        """
        for stage in dict.fromkeys(item.stage for item in self._items):
            own = (item for item in self._items if item.stage is stage and not item.is_part)
            state = {item.key: found.get(self.paths[item.name], item.value) for item in own}
            stage.load_state_dict(state, strict=False)


class _Optimizers:
    """Matches the optimizers' state and groups to those of the checkpoint, by parameter name."""

    def __init__(
        self, fetcher: Fetcher, named: list[optimizers.Named], model: _Model, strict: bool
    ) -> None:
        self._named, self._dtypes = named, model.saved_dtypes
        self.fqns = {fqn for entry in named for fqn in entry.parameters}
        self.saved_fqns: set[str] = set()
        self.others: dict[str, KeyPath] = {}
        self.wanted: dict[KeyPath, TemplateFor | None] = {}
        if not named:
            return
        saved = fetcher.saved
        root = saved.optimizer_root()
        places = saved.names((*root, "param_groups"))
        groups = list(fetcher.fetch({places[at]: None for at in sorted(places, key=int)}).values())
        names = {n: n for group in groups for n in map(without_wrappers, group.get("params", ()))}
        self._states = saved.names((*root, "state"))
        if not saved.notes and self.fqns.isdisjoint(names):
            names, self._states = _without_ddp(names), _without_ddp(self._states)
        renamed = {old: new for new, old in names.items()}
        for group in groups:
            group["params"] = [renamed[without_wrappers(n)] for n in group.get("params", ())]
        self.saved_fqns = set(names)
        self._groups = [optimizers.match_groups(entry, groups, strict) for entry in named]
        self.others = saved.names((*root, "others")) if saved.notes else {}
        for position, entry in enumerate(named):
            for fqn, template_for in optimizers.state_templates(entry, saved).items():
                if path := self._states.get(fqn):
                    self.wanted[path] = template_for
            if path := self.others.pop(str(position), None):
                self.wanted[path] = optimizers.outer_state_template(entry, saved)
        self._root = root
        if saved.names(saving.random_path()):
            self.wanted[saving.random_path()] = None

    def fill(self, found: dict[KeyPath, Any], stages: list[nn.Module]) -> None:
        for position, entry in enumerate(self._named):
            states = {
                fqn: found[self._states[fqn]] for fqn in entry.parameters if fqn in self._states
            }
            exact = {fqn for fqn, p in entry.parameters.items() if self._dtypes.get(fqn) == p.dtype}
            rest = found.get((*self._root, "others", str(position)))
            optimizers.fill(entry, states, self._groups[position], rest, exact)
        states = found.get(saving.random_path(), {})
        for generator in saving.generators_of(stages):
            if generator.device.type in states:
                generator.set_state(states[generator.device.type])


def _unpaired(
    seen: dict[str, Any], model: _Model | None, state: _Optimizers, strict: bool
) -> list[str]:
    """Describe the missing and unexpected keys, or raise for them if `strict`."""
    optimized = seen["optimized"] if state.fqns else {}
    surplus = {
        "The model lacks": [n for n in model.saved if n not in seen["weights"]] if model else [],
        "No optimizer has": sorted(state.saved_fqns.difference(optimized)),
        "There is no taker for the state of optimizer": list(state.others),
    }
    absent = {
        "The checkpoint lacks": seen["absent weights"],
        "The checkpoint has no optimizer state for": [
            n for n in optimized if n not in state.saved_fqns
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
    """Like `_unpaired`, for values that differed between meshes and have no copy for this one."""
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
    """Strip DDP's `module.` prefix, which format version 1 left in the names."""
    return {name.removeprefix("module."): value for name, value in names.items()}


def _may_resize(item: Item) -> bool:
    """Whether this is a buffer that its module may resize on load, as quantisation observers do."""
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
