"""Finding the unsharded tensors that a rank holds beside its shards, and warning of them once."""

import collections
import enum
import gc
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardtensor import internals
from shardtensor.comm import process, world
from shardtensor.comm.trace import LARGE_BYTES, format_bytes, warn_on_first_rank
from shardtensor.construct import live_objects, optimizer_state
from shardtensor.construct.adopt import left_whole
from shardtensor.tensor import quantised
from shardtensor.tensor.base import Sharded, sharded_of
from shardtensor.tensor.deferred_storage import MadePlain
from shardtensor.tensor.gradients import is_ranks_own
from shardtensor.tensor.queue import Queue
from shardtensor.tensor.sharded_tensor import ShardedTensor

_MOST_NAMED = 3


class Reason(enum.Enum):
    """Why tensors are whole, and the remedy. Those with no remedy are small, or were asked for."""

    OTHER_MODEL = "they are another model's", "Call shardtensor.wrap() on it, on all ranks."
    PRIVATE = (
        "they differ by rank, or one rank has changed them alone",
        "They are sharded once they are equal: use one seed, and run the same lines on all ranks.",
    )
    PLAIN_COPY = (
        "they are plain tensors of a weight's shape",
        "Drop a checkpoint once it is loaded, and clone weights after they are sharded.",
    )
    BUFFER = "they are buffers", "If a large one never changes, make it a frozen parameter."
    LEFT_ON_LAYER = (
        "a hook, such as the old weight_norm's, leaves them on its layer",
        "Use torch.nn.utils.parametrizations, which keep nothing.",
    )
    ATTRIBUTE = "they are attributes of a module", "Drop them, or make them frozen parameters."
    SCALE = "they are parts of quantised weights", "Call shardtensor.wrap() after quantising."
    PLAIN_MEMORY = "a plain tensor shares their memory", "Drop that before the model is sharded."
    LATE = (
        "they are plain parameters beside sharded ones",
        "Call shardtensor.wrap() on their model.",
    )
    OPTIMIZER = (
        "they are an optimizer's state",
        "Make it with zeros_like(parameter), or use shardtensor.WholeTensorOptimizer.",
    )
    IGNORED = "ignored_params names them", ""
    GATHERED = "they are inside gathered()", ""
    REPLICATED = "they are placed as Replicate()", ""
    SCALAR = "they are scalars", ""


class Findings:
    """The whole tensors found, by reason. Shared memory counts once, for its first tensor."""

    def __init__(self) -> None:
        self.names: dict[Reason, list[str]] = collections.defaultdict(list)
        self.nbytes = collections.Counter[Reason]()
        # The bytes of this rank's shards of parameters, and those parameters' shapes.
        self.share, self._shapes = 0, set[torch.Size]()
        self._seen: set[object] = set()

    def add_model(self, model: nn.Module) -> None:
        """Add the whole tensors of a model that has sharded parameters."""
        with internals.without_torch_functions():
            for name, tensor in quantised.named_tensors(model, with_own=True):
                self._add_parameter(name, sharded_of(tensor))
            for name, buffer in model.named_buffers():
                self._add(Reason.IGNORED if is_ranks_own(buffer) else Reason.BUFFER, name, buffer)
            self.add_attributes(model)

    def add_attributes(self, model: nn.Module) -> None:
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if type(value) is Tensor:
                    is_weight = any(name + end in module._parameters for end in ("_v", "_orig"))
                    reason = Reason.LEFT_ON_LAYER if is_weight else Reason.ATTRIBUTE
                    self._add(reason, f"{path}.{name}".lstrip("."), value)

    def add_process(self) -> None:
        """Add the whole tensors of the entire process, found through the garbage collector."""
        # The first pass frees a dropped model's graph, the second its parameters.
        for _ in range(2):
            gc.collect()
        roots = live_objects.outermost_modules()
        for model in filter(_has_shards, roots):
            self.add_model(model)
        of_other_models = {id(p) for m in roots if not _has_shards(m) for p in m.parameters()}
        with internals.without_torch_functions():
            for model in roots:
                for name, tensor in (*model.named_parameters(), *model.named_buffers()):
                    self._add(Reason.OTHER_MODEL, f"{type(model).__name__}.{name}", tensor)
                    self._add(Reason.OTHER_MODEL, "", tensor.grad if tensor.is_leaf else None)
            for store in (store for queue in Queue.all for store in list(queue.copies.stores)):
                self._add(Reason.PRIVATE, store.name, store.private.values)
            for parameter, name, tensor in _optimizers_state():
                if id(parameter) in of_other_models:
                    self._add(Reason.OTHER_MODEL, "", tensor)  # it is whole because they are
                else:
                    self._add(Reason.OPTIMIZER, name, tensor)
            for tensor in live_objects.of_class(Tensor):
                is_loose = type(tensor) is nn.Parameter or (
                    type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_nested)
                )
                if is_loose and tensor.dim() > 1 and tensor.shape in self._shapes:
                    self._add(Reason.PLAIN_COPY, "", tensor)

    def is_much(self, reasons: Iterable[Reason]) -> bool:
        total = sum(self.nbytes[reason] for reason in reasons if reason.value[1])
        return total > max(LARGE_BYTES, self.share // 10)

    def lines(self, reasons: Iterable[Reason]) -> list[str]:
        """One line of the warning for each reason, the largest first."""
        lines = []
        for reason in sorted(reasons, key=self.nbytes.__getitem__, reverse=True):
            why, remedy = reason.value
            names = list(dict.fromkeys(filter(None, self.names[reason])))
            listed = ", ".join(names[:_MOST_NAMED]) or f"{len(self.names[reason])} tensors"
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            size = format_bytes(self.nbytes[reason])
            lines.append(
                f"Whole on each rank, since {why}: {listed}{more} ({size}). {remedy}".rstrip()
            )
        return lines

    def _add_parameter(self, name: str, tensor: Tensor) -> None:
        if not isinstance(tensor, ShardedTensor):
            is_part = not isinstance(tensor, nn.Parameter)
            reason = Reason.SCALE if is_part else Reason.LATE
            return self._add(Reason.IGNORED if is_ranks_own(tensor) else reason, name, tensor)
        if (store := tensor._store) in self._seen:
            return None
        self._seen.add(store)
        self._shapes.add(tensor.shape)
        if store in left_whole:
            reason = Reason.PLAIN_MEMORY
            self._seen.add(store.local.untyped_storage())
        elif store.whole is not None:
            reason = Reason.GATHERED
        elif store.sharding.shard_dim is None:
            reason = Reason.REPLICATED if tensor.dim() else Reason.SCALAR
        else:
            self.share += (store.stop - store.start) * store.dtype.itemsize
            for key, value in vars(tensor).items():
                self._add(Reason.SCALE, f"{name}.{key}", value if type(value) is Tensor else None)
            return None
        return self._count(reason, name, store.numel * store.dtype.itemsize)

    def _add(self, reason: Reason, name: str, tensor: Tensor | None) -> None:
        if (
            tensor is None
            or isinstance(tensor, Sharded | DTensor)
            or tensor is not sharded_of(tensor)
        ):
            return
        if nn.parameter.is_lazy(tensor) or tensor.is_meta or internals.is_transformed(tensor):
            return
        is_dense = internals.is_plain(tensor) and tensor.layout is torch.strided
        memory = tensor.untyped_storage() if is_dense else None
        if (key := id(tensor) if memory is None else memory) not in self._seen:
            self._seen.add(key)
            # A sparse tensor has no single storage, and counts as 0 bytes.
            size = tensor.nbytes if tensor.layout is torch.strided and memory is None else 0
            self._count(reason, name, size if memory is None else memory.nbytes())

    def _count(self, reason: Reason, name: str, nbytes: int) -> None:
        self.names[reason].append(name)
        self.nbytes[reason] += nbytes


class _Report:
    is_due = False
    # `MadePlain.count` at the last look. A model that is first used later is whole from then on.
    made_plain = 0
    # The reasons that have been reported since the process group started.
    said = process.owned(set[Reason]())


def report_after_next_step() -> None:
    if world.size() > 1:
        _Report.is_due = True
        _watch_steps()


def after_backward() -> None:
    """Report now if there is no optimizer, since backward is then the end of a step."""
    if _Report.is_due and not optimizer_state.are_any_followed():
        _after_step()


def report_weights_on_layers(models: Sequence[nn.Module]) -> None:
    """Warn of weights that hooks leave on layers, as the old `weight_norm` does.

    They are as large as the whole model as soon as it is built, so this cannot wait for a step.
    """
    if world.size() > 1:
        found = Findings()
        for model in models:
            found.add_attributes(model)
        _say(found, [Reason.LEFT_ON_LAYER])


@process.changes_torch
def _watch_steps() -> list[process.Undo]:
    return [register_optimizer_step_post_hook(_after_step).remove]


def _after_step(*_: object) -> None:
    if torch.compiler.is_compiling():
        return
    if (_Report.is_due or _Report.made_plain != MadePlain.count) and not internals.dispatch_mode():
        _Report.is_due, _Report.made_plain, found = False, MadePlain.count, Findings()
        found.add_process()
        _say(found, [reason for reason in found.names if reason.value[1]])


def _say(found: Findings, reasons: list[Reason]) -> None:
    if found.is_much(new := [reason for reason in reasons if reason not in _Report.said]):
        _Report.said.update(new)
        nbytes = sum(found.nbytes[reason] for reason in new)
        worth_a_line = [reason for reason in new if found.nbytes[reason] > nbytes // 1000]
        heading = f"Beside its shards, each rank holds {format_bytes(nbytes)} whole."
        warn_on_first_rank("\n".join([heading, *found.lines(worth_a_line)]))


def _has_shards(model: nn.Module) -> bool:
    return any(isinstance(sharded_of(t), ShardedTensor) for _, t in quantised.named_tensors(model))


def _optimizers_state() -> Iterator[tuple[object, str, Tensor]]:
    for optimizer in optimizer_state.all_optimizers():
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                for leaf in internals.flatten_tree(value)[0]:
                    if isinstance(leaf, Tensor) and leaf.dim():
                        yield parameter, f"{type(optimizer).__name__}'s {key}", leaf
