"""`init()`: the context in which new parameters are sharded."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.distributed.tensor import Placement
from torch.nn.modules import module as hooks

from shardtensor.comm.groups import local_device
from shardtensor.comm.sharding import Mesh, resolve
from shardtensor.construct import conventions, quantised, whole_tensors
from shardtensor.construct.arguments import require_floating
from shardtensor.construct.filling import counting_early_fills, fill
from shardtensor.construct.placeholders import PlaceholderMode
from shardtensor.construct.session import Session
from shardtensor.tensor import building, queue, rng_sync
from shardtensor.tensor.plain import turn_all_plain


@contextlib.contextmanager
def init(
    mesh: Mesh | None = None,
    *,
    placements: Sequence[Placement] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    lazy: bool = False,
    enabled: bool = True,
) -> Iterator[None]:
    """Shard the parameters that are made inside, with the values that one process would give them.

    Every rank of the mesh must enter the block and build the same model. A nested block inherits
    the arguments that it does not set. This also works as a decorator.

    Args:
        mesh: A `DeviceMesh` or a process group. By default all ranks; the default process group
            is started if there is none.
        placements: `Shard(0)` or `Replicate()` for each dimension of the mesh. By default the
            last dimension shards and the others replicate.
        dtype: The default dtype inside the block, as with `torch.set_default_dtype`.
        device: The default device inside the block. `"cuda"` means this rank's own GPU.
        lazy: Leave parameters without memory until `materialize()` or their first read.
        enabled: If False, parameters made inside stay plain, and the other arguments are ignored.
    """
    if not enabled:
        with building.entered(is_enabled=False):
            yield
        return
    require_floating(dtype, "init")
    with queue.together():
        yield from _build(mesh, placements, dtype, device, lazy)


def _build(
    mesh: Mesh | None,
    placements: Sequence[Placement] | None,
    dtype: torch.dtype | None,
    device: torch.device | str | int | None,
    lazy: bool,
) -> Iterator[None]:
    outer = building.now.session
    device = local_device(device) if device is not None else outer.device if outer else None
    if outer is not None and mesh is None and placements is None:
        sharding = outer.sharding
    else:
        mesh = outer.sharding.mesh if outer is not None and mesh is None else mesh
        sharding = resolve(mesh, placements, device or torch.get_default_device())

    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(rng_sync.SharedStreams(sharding))
        shared.include(rng_sync.generators_for(device or torch.device("cpu")), "enter init()")
        session = Session(sharding, device, lazy or (outer is not None and outer.lazy), outer)
        if dtype is not None:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        if device is not None and device != torch.get_default_device():
            stack.enter_context(device)
        facts = {"ranks": sharding.ranks, "is_lazy": session.lazy, "is_enabled": True}
        stack.enter_context(building.entered(**facts, streams=shared, session=session))
        if outer is None and not session.lazy:
            stack.enter_context(counting_early_fills())
        if outer is None:
            stack.enter_context(_hooked())
        yield
        session.finish()
    if outer is None:
        session.name_parameters()
        for model in session.roots():
            quantised.refuse_other_methods(model)
            conventions.adapt(model)
        whole_tensors.report_weights_on_layers(list(session.roots()))
        stores = (s for s in session.stores if not s.lazy and s.sharding.index is not None)
        fill(sorted(stores, key=lambda store: store.digest.serial))


@contextlib.contextmanager
def _hooked() -> Iterator[None]:
    """Send this thread's registrations of parameters and modules to the current `Session`."""
    thread = threading.get_ident()

    def on_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and building.now.is_enabled:
            building.now.session.on_parameter(module, name, parameter)
        elif threading.get_ident() == thread:
            building.now.session.exempt[id(parameter)] = weakref.ref(parameter)

    def on_module(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if threading.get_ident() == thread and building.now.is_enabled:
            building.now.session.on_module(parent, name, child)

    with contextlib.ExitStack() as stack:
        stack.enter_context(hooks.register_module_parameter_registration_hook(on_parameter))
        stack.enter_context(hooks.register_module_module_registration_hook(on_module))
        stack.callback(turn_all_plain)
        stack.enter_context(PlaceholderMode())
        yield
