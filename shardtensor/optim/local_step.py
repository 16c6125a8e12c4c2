"""Stepping torch's SGD, Adam and AdamW on this rank's shards, as plain tensors ("parts").

These optimizers are elementwise, so stepping each part gives the same result as stepping the whole
tensor. Their `foreach` forms would otherwise send a dozen operators, each with every tensor,
through our dispatch. A step pre-hook may replace the step's arguments, so ours replaces `self` with
a shallow copy of the optimizer that holds the parts. The optimizer itself never changes, so a
closure or a signal handler that looks at it sees sharded state.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from shardtensor import internals
from shardtensor.tensor import device_numbers, digest, scope
from shardtensor.tensor.base import Sharded
from shardtensor.tensor.operands import is_device_number
from shardtensor.tensor.queue import queue_for
from shardtensor.tensor.storage import Storage, write_position

Group = dict[str, Any]
# The attributes that `GradScaler` sets on a fused optimizer for the length of a step.
_SCALER_ATTRIBUTES = "grad_scale", "found_inf"


class _State:
    """Replaces `optimizer.state` in a step. It finds the state of a part, or of any parameter."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._own = optimizer.state
        self.by_id: dict[int, Group] = {}

    def __getitem__(self, parameter: Tensor) -> Any:
        found = self.by_id.get(id(parameter))
        return self._own[parameter] if found is None else found


class LocalStep:
    """Implements `scope.LocalStep`. The step runs on `proxy`, the copy of the optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self.proxy = optimizer, object.__new__(type(optimizer))
        vars(self.proxy).update(vars(optimizer))

    def prepare(self) -> None:
        optimizer, groups = self._optimizer, []
        state = _State(optimizer)
        with internals.outside_user_modes():
            for group in optimizer.param_groups:
                parts, rest = self._split(group, state)
                groups += [{**group, "params": some} for some in (parts, rest) if some]
        vars(self.proxy).update(vars(optimizer), param_groups=groups, state=state)

    def _split(self, group: Group, state: _State) -> tuple[list[Tensor], list[Tensor]]:
        """Split a group into plain parts and the other parameters. All ranks decide alike."""
        optimizer, parts, rest = self._optimizer, [], []
        is_sgd = type(optimizer) is SGD
        needs_state = not is_sgd or group["momentum"] != 0
        # A step that makes state must make it sharded. Other entries may be a wrapper's own.
        made_by_first_step = "momentum_buffer" if is_sgd else "exp_avg"
        from_scaler = [vars(optimizer).get(name) for name in _SCALER_ATTRIBUTES]
        writes_gradients = from_scaler[0] is not None or (is_sgd and group["nesterov"])
        step: _Step | None = None
        for parameter in group["params"]:
            if (gradient := internals.get_grad(parameter)) is None:
                continue
            own = optimizer.state.get(parameter) or {}
            if isinstance(parameter, Sharded) and (made_by_first_step in own or not needs_state):
                step = step or _Step(optimizer, group, from_scaler)
                if (
                    part := step.add(parameter, gradient, own, state, writes_gradients)
                ) is not None:
                    parts.append(part)
                    continue
            rest.append(parameter)
        if step is not None:
            step.finish()
        return parts, rest


class _Step:
    """Prepares the parts of one parameter group for one step."""

    def __init__(self, optimizer: Optimizer, group: Group, from_scaler: list[Any]) -> None:
        options = [
            value for name, value in group.items() if name in optimizer.defaults
        ] + from_scaler
        options = [v for value in options for v in (value if type(value) is tuple else [value])]
        self._scaler_devices = {tensor.device for tensor in from_scaler if tensor is not None}
        self._is_possible = not group["differentiable"]
        self._is_possible &= not any(isinstance(value, Sharded) for value in options)
        self._is_fused = bool(group["fused"])
        self._on_device = list(filter(is_device_number, options))
        on_host = [
            v for v in options if isinstance(v, Tensor | float | int) and not is_device_number(v)
        ]
        self._digest = digest.of_argument(on_host) if self._is_possible else 0
        self._write = f"{type(optimizer).__name__}.step", write_position()
        self._queues: dict[object, Storage] = {}
        self._stepped: list[Tensor] = []

    def add(
        self, parameter: Sharded, gradient: Any, own: Group, state: _State, writes_gradient: bool
    ) -> Tensor | None:
        """Return the parameter's part, with gradient and state, or None if it must dispatch.

        The step will bypass our dispatch, so this adds its write to each storage's digest, the hash
        of writes that the ranks compare.
        """
        store = parameter._store
        if store.queue not in self._queues:
            # The ranks synchronise here; a queue means no direct writes.
            if queue_for(store) is not None:
                return None
            self._queues[store.queue] = store
        window, form, change = parameter._window, store.form, self._digest
        if not (
            self._has_exact_kernels(store)
            and window.form is not None
            and window.numel == store.numel
        ):
            return None
        names, stores = [], []
        for name, value in (("", parameter), ("", gradient), *own.items()):
            if isinstance(value, Sharded):
                other, its = value._store, value._window
                # Each tensor must cover its storage, and be sharded like the parameter.
                if other.form != form or its.form != window.form or other.device != store.device:
                    return None
                if its.dtype is not store.dtype or other.dtype is not store.dtype:
                    return None
                if other.whole is not None or other.private is not None:
                    return None
                names.append(name)
                stores.append(other)
            # Only a counter may be plain. A scalar parameter's loaded moments look like one.
            elif (
                not name
                or not isinstance(value, Tensor)
                or value.dim()
                or (not window.shape and name != "step")
            ):
                return None
            elif not self._is_fused and value.is_cpu:  # Adam's `step` counter
                change += int(value)
        parts = [other.read(can_wait=False) for other in stores]
        change = hash((change, stores[1].digest.identity, *[s.digest.value for s in stores]))
        for written in stores if writes_gradient else (store, *stores[2:]):
            written.digest.add(change, self._write)
        part = parts[0].detach()
        part.grad = parts[1]
        state.by_id[id(part)] = own | dict(zip(names[2:], parts[2:], strict=True))
        self._stepped.append(parameter)
        return part

    def finish(self) -> None:
        for store in self._queues.values() if self._stepped else ():
            device_numbers.compare_later([self._on_device], store)
        # Torch's unfused kernels bump the version, and its fused ones do not.
        if not self._is_fused:
            torch.autograd.graph.increment_version(self._stepped)

    def _has_exact_kernels(self, store: Storage) -> bool:
        """Whether stepping the part gives the same bits as stepping the whole tensor.

        On a CPU, unfused kernels round 16-bit floats differently depending on an element's
        position. See [Note: the vector tail] in deferred/elementwise.py.
        """
        # As with CPU offload.
        if not store.dtype.is_floating_point or self._scaler_devices - {store.device}:
            return False
        if not self._is_possible or store.sharding.index is None:
            return False
        return self._is_fused or store.dtype.itemsize > 2 or store.device.type != "cpu"


# Only these exact classes: a subclass's step need not be elementwise.
scope.local_steps.update(dict.fromkeys([SGD, Adam, AdamW], LocalStep))
