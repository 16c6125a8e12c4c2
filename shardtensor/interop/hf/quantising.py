"""Quantising a model while it loads, with the work spread over the ranks.

Transformers hands each weight to its quantiser's operation. Our replacement only queues the weight,
which has not been read yet. Then each rank takes one weight, reads it and runs the stock operation.
The results are broadcast one at a time, and `init()` shards them. So a rank holds at most one
unquantised weight.
"""

import io
import pickle
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps

from shardtensor import internals
from shardtensor.comm import tree
from shardtensor.comm.agreement import agree
from shardtensor.comm.sharding import Sharding
from shardtensor.errors import CheckpointError
from shardtensor.layout import Window, view_in
from shardtensor.progress import Advance, progress
from shardtensor.tensor import building, quantised, transfer
from shardtensor.tensor.fallback import read_values

_ACTION = "quantise"


class _Job(NamedTuple):
    name: str
    unread: Any
    options: dict[str, Any]


class SharedQuantising(ConversionOps):
    """Replaces a quantiser's operation. Call `finish` once transformers has passed all weights."""

    def __init__(self, operation: Any, sharding: Sharding, device: torch.device) -> None:
        self._operation, self._sharding, self._device = operation, sharding, device
        self._jobs: list[_Job] = []

    def __deepcopy__(self, memo: Any) -> "SharedQuantising":
        return self

    def convert(self, input_dict: dict[str, Any], **options: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for name, value in input_dict.items():
            job = _Job(name, value[0] if isinstance(value, list) else value, options)
            if isinstance(_place_of(job)[0], nn.Embedding):  # cannot wait, since it may change ties
                results |= self._quantise(job)
            else:
                self._jobs.append(job)
                options["missing_keys"].discard(name)
        return results

    def finish(self) -> None:
        if self._sharding.index is None:
            self._jobs = []
            return
        with progress("Quantising", sum(job.unread.nbytes for job in self._jobs)) as advance:
            self._work_off(advance)

    def _work_off(self, advance: Advance) -> None:
        channel = self._sharding.channel()
        while self._jobs:
            jobs, self._jobs = self._jobs[: channel.size], self._jobs[channel.size :]
            own, failure = None, None
            try:
                own = self._run(jobs[channel.index]) if channel.index < len(jobs) else None
            except Exception as error:
                failure = error
            said = failure and f"Could not quantise {jobs[channel.index].name}: {failure!r}"
            with channel.expecting_long_waits():
                if said := agree(channel, _ACTION, (), said, merge=lambda a, b: a or b):
                    raise CheckpointError(said) from failure
            for index, job in enumerate(jobs):
                self._share(job, channel.ranks[index], own if index == channel.index else None)
                advance(job.unread.nbytes)

    def _quantise(self, job: _Job) -> dict[str, Any]:
        with building.entered(is_enabled=False):
            whole = read_values(job.unread.clone(), _ACTION).to(self._device)
            options = {**job.options, "full_layer_name": job.name}
            return self._operation.convert({job.name: [whole]}, **options)

    def _run(self, job: _Job) -> tuple[Any, dict[str, Any]]:
        """The quantised weight, and the attributes that the operation has given its module."""
        module, name = _place_of(job)
        before, blank = dict(vars(module)), module._parameters[name]
        weight = self._quantise(job).get(job.name, module._parameters[name])
        module._parameters[name] = blank
        return weight, {k: v for k, v in vars(module).items() if before.get(k) is not v}

    def _share(self, job: _Job, rank: int, own: Any) -> None:
        """Broadcast the result of `job` from `rank`, which has it as `own`, and put it in place."""
        (module, name), channel = _place_of(job), self._sharding.channel()
        with internals.outside_user_modes():
            memories: list[Tensor] = []
            outline = None if own is None else _Outliner(module, memories).outline(own)
            outline = agree(channel, _ACTION, (), outline, merge=tree.first_given)
            weight, attributes = _Builder(outline, module, memories, self._device).load()
            for memory in memories:
                transfer.broadcast(channel, rank, memory, job.name)
        vars(module).update(attributes)
        weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight)
        vars(weight)["_is_hf_initialized"] = True
        setattr(module, name, weight)


def _place_of(job: _Job) -> tuple[Any, str]:
    path, _, name = job.name.rpartition(".")
    return job.options["model"].get_submodule(path), name


class _Outliner(pickle.Pickler):
    """Pickles a value without its tensors' data. Their storages are appended to `memories`."""

    def __init__(self, module: nn.Module, memories: list[Tensor]) -> None:
        self._file, self._module, self._memories = io.BytesIO(), module, memories
        self._numbers: dict[Any, int] = {}
        super().__init__(self._file)

    def outline(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, part: Any) -> Any:
        if type(part) is not Tensor:
            return "module" if part is self._module else None
        if (memory := part.untyped_storage()) not in self._numbers:
            self._numbers[memory] = len(self._memories)
            self._memories.append(part.new_empty(0, dtype=torch.uint8).set_(memory))
        return self._numbers[memory], memory.nbytes(), part.is_cpu, Window.of(part)

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, types.MethodType) and part.__self__ is self._module:
            return _bind, (part.__func__, self._module)
        if isinstance(part, Tensor) and not quantised.is_wrapper(part):
            return internals.make_subclass, (type(part), part.data), vars(part), None, None, _set
        return NotImplemented


class _Builder(pickle.Unpickler):
    """Unpickles what `_Outliner` wrote, on `memories`. It allocates those that this rank lacks."""

    def __init__(
        self, outline: bytes, module: nn.Module, memories: list[Tensor], device: torch.device
    ) -> None:
        self._module, self._memories, self._device = module, memories, device
        super().__init__(io.BytesIO(outline))

    def persistent_load(self, key: Any) -> Any:
        if key == "module":
            return self._module
        number, nbytes, is_cpu, window = key
        if number == len(self._memories):
            place = "cpu" if is_cpu else self._device
            self._memories.append(torch.empty(nbytes, dtype=torch.uint8, device=place))
        return view_in(window, self._memories[number]).data


def _bind(function: Any, module: nn.Module) -> Any:
    return types.MethodType(function, module)


def _set(parameter: Tensor, attributes: dict[str, Any]) -> None:
    vars(parameter).update(attributes)
