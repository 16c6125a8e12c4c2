"""Every use of torch's private API, each behind one name that the tests exercise."""

import contextlib
import copy
import io
import logging
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils._python_dispatch as python_dispatch
import torch.utils._pytree as pytree
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.distributed.tensor import DTensor, placement_types
from torch.utils import checkpoint

Op = torch._ops.OpOverload
Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# What `fully_shard` places a tensor-parallel weight as. It has `dim` and `split_factor`.
StridedShard = placement_types._StridedShard
DispatchMode = python_dispatch.TorchDispatchMode
T = TypeVar("T", bound=Tensor)
F = TypeVar("F", bound=Callable[..., Any])

# Contexts in which `__torch_function__` is skipped: for subclasses only, or for modes as well.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_torch_functions = torch._C.DisableTorchFunction
# A context that turns `__torch_function__` back on inside either.
with_torch_functions = torch._C._EnableTorchFunction
# The `__torch_function__` of a subclass that is to be treated as a plain tensor.
no_torch_function = torch._C._disabled_torch_function_impl
# A context in which autograd tracks neither views nor writes, which makes them twice as quick.
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
are_subclass_functions_on = torch._C._is_torch_function_enabled
is_any_autocast_on = torch._C._is_any_autocast_enabled

# Nested containers, including those that libraries have registered, such as model outputs.
flatten_tree, unflatten_tree = pytree.tree_flatten, pytree.tree_unflatten

# The code of the frame that is on the stack for as long as a module is being called.
MODULE_CALL = torch.nn.Module._call_impl.__code__
# How many calls that frame is away from a forward pre-hook.
MODULE_HOOK_DEPTH = 2

# The code of the frame that is on the stack during `backward()` or `autograd.grad()`.
BACKWARD_CALL = torch.autograd.graph._engine_run_backward.__code__

# The code that deep-copies a parameter, and that which unpickles one. Neither calls a hook.
PARAMETER_COPY = torch.nn.Parameter.__deepcopy__.__code__
PARAMETER_REBUILDS = tuple(
    getattr(torch._utils, f"_rebuild_parameter{kind}").__code__ for kind in ("", "_with_state")
)
# The only call on the new parameter that a torch function mode sees during that unpickling.
SET_HOOKS = Tensor._backward_hooks.__set__  # type: ignore[union-attr]

# The namespaces of the C++ functions that torch's public modules export or call.
BINDINGS = tuple(
    getattr(torch._C, name)
    for name in (
        "TensorBase",
        "_VariableFunctions",
        "_nn",
        "_linalg",
        "_special",
        "_fft",
        "_sparse",
    )
)

# What `RNNBase.flatten_parameters()` calls to move an RNN's weights into one buffer for cuDNN.
flatten_rnn_weights = torch._cudnn_rnn_flatten_weight

_CACHES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
share_storage = torch._functionalize_unsafe_set
_BASE_GRAD: Any = torch._C.TensorBase.__dict__["grad"]
_BASE_DATA: Any = torch._C.TensorBase.__dict__["data"]


class outside_user_modes:
    """Run as if no torch function mode, `inference_mode` or autograd were in force.

    Selective activation checkpointing does not see the operators either. It would otherwise replay
    ours when it recomputes.
    """

    # A step enters this hundreds of times, so it uses the C++ guards directly.
    __slots__ = ("_cache", "_functions", "_inference")

    def __enter__(self) -> None:
        self._functions, self._inference = without_torch_functions(), torch._C._InferenceMode(False)
        self._functions.__enter__()
        self._inference.__enter__()  # on leaving, this puts back the grad mode too
        torch._C._set_grad_enabled(False)
        is_caching = torch._C._len_torch_dispatch_stack() and isinstance(dispatch_mode(), _CACHES)
        self._cache = python_dispatch._pop_mode() if is_caching else None

    def __exit__(self, *error: Any) -> None:
        if self._cache is not None:
            python_dispatch._push_mode(self._cache)
        self._inference.__exit__(*error)
        self._functions.__exit__(*error)


@contextlib.contextmanager
def as_in_dispatch() -> Iterator[None]:
    """Run a queued operator as `__torch_dispatch__` would have: below autograd and autocast."""
    with (
        outside_user_modes(),
        torch._C._DisableAutocast(),
        below_autograd(),
    ):
        yield


def without_torch_function(attribute: Any) -> Any:
    """One of `Tensor`'s attributes, as a property that skips a subclass's `__torch_function__`."""
    get, put = attribute.__get__, attribute.__set__

    def getter(tensor: Tensor) -> Any:
        with without_subclass_functions():
            return get(tensor)

    def setter(tensor: Tensor, value: Any) -> None:
        with without_subclass_functions():
            put(tensor, value)

    return property(getter, setter, lambda tensor: setter(tensor, None))


class _Anchor(Tensor):
    __torch_function__: Any = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        return NotImplemented


def make_anchor(nbytes: int, device: torch.device) -> Tensor:
    """An anchor: an empty tensor whose storage has `nbytes` but no memory. See `make_wrapper`."""
    anchor = Tensor._make_wrapper_subclass(
        _Anchor, (0,), (1,), 0, None, torch.uint8, device=device, storage_size=nbytes
    )
    # C++ code that asks for its memory, such as `to_dlpack`, must not be handed a null pointer.
    torch._C._set_throw_on_mutable_data_ptr(anchor)
    return anchor


def make_wrapper(
    cls: type[T],
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
    anchor: Tensor | None,
) -> T:
    """A tensor with this metadata and no memory. Those with one `anchor` are aliases to torch."""
    tensor = Tensor._make_wrapper_subclass(cls, shape, stride, offset, None, dtype, device=device)
    if anchor is None:
        torch._C._set_throw_on_mutable_data_ptr(tensor)
    else:
        share_storage(tensor, anchor)
    return tensor


@contextlib.contextmanager
def resolving_lazy_bits() -> Iterator[None]:
    """Honour conjugated and negated views, which `__torch_dispatch__` otherwise ignores."""
    keep, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey
    with keep(keys.Conjugate, False), keep(keys.Negative, False), keep(keys.ZeroTensor, False):
        yield


def set_lazy_bits(tensor: Tensor, conj: bool, neg: bool) -> None:
    """Mark `tensor` as conjugated or negated, without touching its memory."""
    torch._C._set_conj(tensor, conj)
    torch._C._set_neg(tensor, neg)


def copy_metadata(target: Tensor, source: Tensor) -> None:
    """Give the wrapper `target` the shape, strides, dtype and device of the wrapper `source`."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.Python).add(
        torch._C.DispatchKey.PythonTLSSnapshot
    )
    with without_torch_functions(), torch._C._ExcludeDispatchKeyGuard(keys):
        _BASE_DATA.__set__(target, source)


# The getter and setter of `Tensor.data`, which bypass a subclass's override.
get_plain_data, set_plain_data = _BASE_DATA.__get__, _BASE_DATA.__set__
# The getter and setter of `Tensor.grad`, which are quicker where torch functions are off already.
get_grad, set_grad = _BASE_GRAD.__get__, _BASE_GRAD.__set__
requires_grad: Callable[[Tensor], bool] = torch._C.TensorBase.__dict__["requires_grad"].__get__
get_grad_fn = torch._C.TensorBase.__dict__["grad_fn"].__get__


def make_subclass(cls: type[T], plain: Tensor) -> T:
    """An instance of `cls` on the memory of `plain`, made without calling the class."""
    return Tensor._make_subclass(cls, plain)


def swap_implementations(first: Tensor, second: Tensor) -> None:
    """Swap the C++ tensors behind two Python objects.

    Unlike `torch.utils.swap_tensors`, this works while weak references are alive, as in `nn.LSTM`.
    """
    torch._C._swap_tensor_impl(first, second)


def give_memory(tensor: Tensor, local: Tensor) -> None:
    """Make a meta tensor or DTensor use the memory of `local`, keeping its Python identity."""
    real = local
    if isinstance(tensor, DTensor):
        real, tensor._local_tensor = DTensor(local, tensor._spec, requires_grad=False), local
    with keeping_hooks(tensor):
        swap_implementations(tensor, real.detach().requires_grad_(tensor.requires_grad))


def offloaded_by_fsdp(module: Any) -> list[Tensor]:
    """The parameters of an `FSDPModule` itself that its policy keeps in host memory."""
    return [p.sharded_param for p in _fsdp_parameters(module) if p.offload_to_cpu]


def meshes_of_fsdp(module: Any) -> set[Any]:
    """The meshes that an `FSDPModule` averages its own parameters' gradients over."""
    return {parameter.mesh_info.mesh for parameter in _fsdp_parameters(module)}


def _fsdp_parameters(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
    return [parameter for group in groups for parameter in group.fsdp_params]


def references_in_torch(tensor: Tensor) -> int:
    """How many views, autograd graphs and calls under way refer to `tensor`."""
    return use_count(tensor) - 1


# `references_in_torch`, plus one for the tensor's Python object.
use_count: Callable[[Tensor], int] = torch._C.TensorBase._use_count  # type: ignore[attr-defined]


@contextlib.contextmanager
def keeping_hooks(tensor: Tensor) -> Iterator[None]:
    """Carry a leaf's hooks over a swap of its implementation. Hooks added inside come first."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    saved = dict(before or {})
    if before is not None:
        before.clear()
    tensor._backward_hooks = None
    try:
        yield
    finally:
        with without_torch_functions():
            if before is not None:
                before.update({**(tensor._backward_hooks or {}), **saved})
                tensor._backward_hooks = before
            if after is not None:
                tensor._post_accumulate_grad_hooks = after


def before_data_is_set(callback: Callable[[Tensor, Tensor], None]) -> torch.library.Library:
    """Call `callback(target, source)` ahead of `target.data = source` if either is a subclass.

    The registration lasts as long as the library object that this returns.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: Tensor, source: Tensor) -> bool:
        callback(target, source)
        key = torch._C.DispatchKeySet(torch._C.DispatchKey.PythonTLSSnapshot)
        with without_torch_functions(), torch._C._ExcludeDispatchKeyGuard(key):
            return decompose(op, (target, source), {})

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


# An id of a tensor's storage, unique among live storages. Raises if the tensor has none.
memory_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def tensors_on(memory: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(memory._cdata) - 1


def tensors_on_memory_of(tensor: Tensor) -> int:
    """How many tensors, this one included, share the memory of the plain `tensor`."""
    return tensors_on(tensor.untyped_storage())


def reference_counts(tensor: Tensor) -> tuple[int, ...]:
    """The counts of references to a tensor, its base and its storage, in Python and in C++."""
    counts = sys.getrefcount(tensor), use_count(tensor), tensors_on_memory_of(tensor)
    base = tensor._base
    return counts if base is None else (*counts, sys.getrefcount(base), use_count(base))


def is_plain(tensor: Tensor) -> bool:
    """Whether operators on `tensor` reach torch's own kernels, with no subclass in between."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


# Whether a tensor belongs to a `torch.func` transform, and has no memory of its own.
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def in_transform() -> bool:
    """Whether a `torch.func` transform, such as `vmap`, is running."""
    return torch._C._are_functorch_transforms_active()


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack() if in_transform() else contextlib.nullcontext()


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Run outside every transform, dispatch mode and TorchScript trace."""
    trace = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with outside_transforms(), outside_dispatch_modes():
            yield
    finally:
        torch._C._set_tracing_state(trace)  # type: ignore[attr-defined]


def write_count(tensor: Tensor) -> int:
    """Autograd's count of the in-place writes to `tensor` and its views."""
    with without_torch_functions():
        return 0 if tensor.is_inference() else tensor._version


# A quicker `write_count`, where torch functions are off and the tensor is not an inference tensor.
plain_write_count = operator.attrgetter("_version")


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def is_composite(op: Op) -> bool:
    """Whether `op` is defined in terms of other operators, with no kernel of its own."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(op.name())
        and has_kernel(op.name(), _COMPOSITE)
        and not has_kernel(op.name(), "CPU")
    )


def decompose(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition of a composite operator."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def run_generic_kernel(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run an operator's one C++ kernel for all devices, which calls other operators."""
    return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def in_backward() -> bool:
    return backward_id() != -1


def is_backward_for_chosen_inputs() -> bool:
    """Whether the running backward is `autograd.grad` or `backward(inputs=...)`."""
    return not torch.autograd._is_checkpoint_valid()


def in_custom_forward() -> bool:
    """Whether an `autograd.Function` is running its forward, which turns forward-mode AD off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that autograd takes this one to be a view of, or else this one."""
    return tensor if tensor._base is None else tensor._base


# An id that tells the running backward from those that it is nested in. It is -1 outside backward.
backward_id = torch._C._current_graph_task_id


def running_node() -> Any:
    """The autograd node that backward is running, or whose hooks it is running."""
    return torch._C._current_autograd_node()


def graph_position(node: Any = None) -> int:
    """How many nodes this thread had recorded before `node`, or has recorded so far."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def run_early(node: Any) -> None:
    """Have backward run a node as soon as its inputs are ready, as it does a leaf's accumulator."""
    node._set_sequence_nr(EARLY)


# A context in which writes to a tensor leave its version counter unchanged.
keeping_write_count = torch.autograd._unsafe_preserve_version_counter

# The `graph_position` of a node after `run_early`.
EARLY = 2**63


def outside_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    return python_dispatch._disable_current_modes()


def gradient_hooks(leaf: Tensor) -> dict[int, Any]:
    """What `register_hook` has added. Call this with torch functions off."""
    return leaf._backward_hooks or {}


def most_gradient_hooks(leaves: Sequence[Tensor]) -> int:
    """The largest length of `gradient_hooks`, in a loop that runs in C."""
    hooks = filter(None, map(operator.attrgetter("_backward_hooks"), leaves))
    return max(map(len, hooks), default=0)


def add_tensor_hook(node: Any, hook: Callable[[Tensor], Any]) -> None:
    """`register_hook` on a node's first output. `autograd.grad` runs it, unlike a node's hook."""
    holder = torch.empty(0, device="cpu")
    holder._backward_hooks = {0: hook}
    node._register_hook_dict(holder)


def post_accumulate_hooks(leaf: Tensor) -> dict[int, Any]:
    """The live dictionary of a leaf's post-accumulate hooks. Call this with torch functions off."""
    return leaf._post_accumulate_grad_hooks or {}


def is_accumulating_gradient() -> bool:
    """Whether backward has reached a leaf, and runs its hooks or adds to its `.grad`."""
    return isinstance(running_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def will_accumulate(leaf_node: Any = None) -> bool:
    """Whether the running backward adds to a leaf's `.grad`, which `autograd.grad` does not.

    By default, the leaf is the one whose hooks are running.
    """
    try:
        return torch._C._will_engine_execute_node(leaf_node or running_node())
    except RuntimeError:
        return False


def submodules(model: torch.nn.Module) -> list[torch.nn.Module]:
    """`model.modules()` in any order, without the cost of building their names."""
    found, seen = [model], {None, model}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def move_inputs(args: Args, kwargs: Kwargs, device: torch.device) -> tuple[Args, Kwargs]:
    """Move a call's tensors to a device, as DDP does with `device_ids`."""
    from torch.distributed.utils import _to_kwargs

    moved_args, moved_kwargs = _to_kwargs(args, kwargs, device, False)
    return (moved_args[0], moved_kwargs[0]) if moved_args else (args, kwargs)


is_profiling = torch._C._autograd._profiler_enabled


def is_torchs_ddp(module: object) -> bool:
    """Whether `module` is torch's own DDP, judged by its reducer. Our subclass has none."""
    return isinstance(vars(module).get("reducer"), dist.Reducer)


def is_under_fsdp(module: object) -> bool:
    """Whether `fully_shard` was applied to `module`. Its parameters look plain while gathered."""
    return hasattr(type(module), "_get_fsdp_state")


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether `module` has forward hooks or pre-hooks other than shardtensor's."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("shardtensor.") for hook in hooks)


def remove_global_forward_hook(handle: Any) -> None:
    """Remove a hook. `handle.remove()` leaves its entry in torch's table of `with_kwargs` hooks."""
    handle.remove()
    torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def takes_hooks(optimizer: Any) -> bool:
    """Whether `Optimizer.__init__` has made its tables of hooks."""
    return "_optimizer_load_state_dict_post_hooks" in vars(optimizer)


def step_hooks(optimizer: Any) -> tuple[Any, Any]:
    """The ordered dictionaries of what an optimizer itself calls before and after each step."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def is_under_join(joinable: Any) -> bool:
    """Whether a `Join` has been made for `joinable`. This stays true after the block ends."""
    return joinable._join_config.enable


def refresh_weight_list(module: torch.nn.RNNBase) -> None:
    """Make a recurrent module's list of weights follow its attributes."""
    module._update_flat_weights()


def after_backward(callback: Any) -> None:
    """Call `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def can_hook_saved_tensors() -> bool:
    return torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def saved_tensor_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks` that is in force, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class PassingHook:
    """The base of a saved-tensor pack hook that delegates to `others`, the previous hooks.

    From torch 2.16 selective checkpointing refuses unknown hooks. These attributes make it skip
    ours.
    """

    others: Any = None
    _checkpoint_internal = True
    _user_hooks = property(operator.attrgetter("others"))


push_saved_tensor_hooks = torch._C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = torch._C._autograd._pop_saved_tensors_default_hooks


def dispatch_mode() -> Any:
    """The innermost `DispatchMode` that is in force, or None."""
    return python_dispatch._get_current_dispatch_mode()


def computes_values() -> bool:
    """False under a `DispatchMode` that only tracks sizes, whose tensors hold no real values."""
    return getattr(dispatch_mode(), "computes_values", True)


def at_trace_time(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_compiler_running() -> bool:
    """`torch.compiler.is_compiling()`, which torch 2.11 leaves false in the compiler's own code."""
    return torch.compiler.is_compiling() or torch._guards.CompileContext.try_get() is not None


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


@at_trace_time
def compiles_one_graph(unless_of: str = "") -> bool:
    """Whether Dynamo is tracing with `fullgraph=True`, in a function not named `unless_of`."""
    return bool(getattr(_tracer(), "one_graph", False)) and _tracer().f_code.co_name != unless_of


def compile_without_cuda_graphs() -> bool:
    """Turn CUDA graphs off for the graph that is being traced. Returns whether they were on."""
    from torch._inductor import config

    output = getattr(_tracer(), "output", None)
    settings = getattr(getattr(output, "compiler_fn", None), "get_compiler_config", None)
    if output is None or settings is None or not hasattr(settings, "__self__"):
        return False
    # Change a copy: compiled code is reused for another block only while their backends are equal.
    backend = copy.copy(settings.__self__)
    if not backend.config.get("triton.cudagraphs", config.triton.cudagraphs):
        return False
    backend.config, output.compiler_fn = {**backend.config, "triton.cudagraphs": False}, backend
    return True


def add_joint_graph_pass(change: Callable[[Any, Sequence[Any]], None]) -> Callable[[], None]:
    """Have the compiler call `change` with each joint forward-backward graph and its real inputs.

    Returns a function that undoes this. The compiler's cache key ignores such passes, so a tag is
    added to the key.
    """
    from torch._functorch import config

    earlier: Any = config.joint_custom_pass
    tag = torch.compiler.config.cache_key_tag

    def run(graph: Any, inputs: Any) -> Any:
        change(graph, [] if _tracer() is None else _tracer().output.example_inputs())
        return graph if earlier is None else earlier(graph, inputs)

    def put(joint_pass: Any, cache_tag: str) -> None:
        config.joint_custom_pass, torch.compiler.config.cache_key_tag = joint_pass, cache_tag

    put(run, f"{tag} shardtensor")
    return lambda: put(earlier, tag)


def allow_foreach(cls: Any) -> None:
    """Let optimizers and gradient clipping choose their `foreach` path for `cls`."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def fake_mode() -> Any:
    """The context in which new tensors have only metadata, and operators compute only that."""
    from torch._subclasses import FakeTensorMode

    # It logs a traceback of each error that it also raises.
    logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)
    return FakeTensorMode(allow_fallback_kernels=False)


class MemoryTracker:
    """The bookkeeping of torch's `MemTracker`, with the caller's own categories, `kinds`.

    Its hooks are not installed. They ask for a parameter's whole memory, and they hook its
    gradient, which would take a step off its usual path.
    """

    def __init__(self, kinds: Sequence[str]) -> None:
        from torch.distributed._tools.mem_tracker import MemTracker

        tracker: Any = MemTracker()
        self._tracker, self._kinds, tracker._ref_class = tracker, kinds, kinds

    def add(self, tensor: Tensor, kind: str) -> None:
        """Count a tensor's memory until it is freed, unless it is counted already."""
        self._tracker._track(kind, tensor)

    def count_as(self, tensor: Tensor, kind: str) -> None:
        self._tracker._update_and_maybe_create_winfos(tensor, kind)

    def now(self) -> dict[str, int]:
        sizes = self._tracker._curr_mem_snap.get(torch.device("cpu"), {})
        return {kind: sizes.get(kind, 0) for kind in self._kinds}


def start_fake_process_group(ranks: int) -> None:
    """Become rank 0 of a world in which no other process exists."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)


def new_process_group(
    name: str,
    ranks: list[int],
    backend: str,
    timeout: timedelta,
    options: Any,
    device: torch.device | None,
) -> dist.ProcessGroup:
    """`new_group`, called by the members alone, under a name that they choose.

    The public function either needs every rank of the world, or derives the name from the number
    of groups that the caller has, which need not be that of the other members.
    """
    c10d, world = dist.distributed_c10d, dist.distributed_c10d._get_default_group()
    worlds_device = world.bound_device_id
    # With a bound device, torch would split the world's communicator, which takes every rank.
    world.bound_device_id = None
    try:
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(world.rank()),
            ranks,
            dist.Backend(backend),
            default_store(),
            c10d.GroupName(name),
            backend_options=options,
            timeout=timeout,
            device_id=device,
            group_desc="shardtensor",
        )
    finally:
        world.bound_device_id = worlds_device
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def collectives_entered() -> dict[str, int]:
    """For each of the script's process groups, how many collectives this rank has begun in it."""
    counts = {"new groups": dist.get_pg_count()}  # making one waits for its ranks too
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError):  # not every backend counts them
            if group.group_desc != "shardtensor":
                counts[str(group.group_name)] = group._get_sequence_number_for_group()
    return counts


def lazy_nccl_options() -> Any:
    """Options with which NCCL connects in its first collective. None where it always does."""
    kind = getattr(getattr(dist, "ProcessGroupNCCL", None), "Options", None)
    if kind is None or not hasattr(kind, "lazy_init"):
        return None
    options = kind()
    options.lazy_init = True
    return options


def default_store() -> dist.Store:
    """The store through which the ranks of the default process group have connected."""
    return dist.distributed_c10d._get_default_store()


def connect_again(store: Any) -> dist.Store:
    """The same store through a connection of its own, for another thread to wait on."""
    return store.clone()


def abort_process_groups() -> None:
    """`destroy_process_group()`, but dropping unfinished collectives and waiting for no rank."""
    dist.distributed_c10d._abort_process_group()


def backend_settings(
    group: dist.ProcessGroup, device: torch.device
) -> tuple[timedelta, Any] | None:
    """The timeout and options of a group's backend for `device`, if it has one that tells them."""
    try:
        options = group._get_backend(device).options
        return options._timeout, options
    except (RuntimeError, AttributeError):
        return None


def start_all_gather(group: Any, wholes: list[Tensor], parts: list[Tensor]) -> Any:
    """Several `all_gather_into_tensor` in one call. Torch 2.13 gave the method a new name."""
    start = getattr(group, "all_gather_single_coalesced", None)
    return (start or group.allgather_into_tensor_coalesced)(wholes, parts)


def start_reduce_scatter(group: Any, sums: list[Tensor], wholes: list[Tensor]) -> Any:
    start = getattr(group, "reduce_scatter_single_coalesced", None)
    return (start or group.reduce_scatter_tensor_coalesced)(
        sums, wholes, dist.ReduceScatterOptions()
    )


def checkpoint_place(file: str, offset: int, length: int) -> Any:
    """A record's location, in the form that `torch.distributed.checkpoint` reads."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, offset, length)


def undo_checkpoint_transforms(place: Any, record: Any) -> Any:
    """A stream that decodes a record that torch wrote through an extension, such as zstd."""
    from torch.distributed.checkpoint import FileSystemReader

    transforms: Any = FileSystemReader("").transforms
    return transforms.transform_load_stream(None, place.transform_descriptors, record)


def unpickle_without_values(data: bytes) -> tuple[Any, dict[torch.UntypedStorage, str]]:
    """The `data.pkl` of a `torch.save`, read with `weights_only`, on the meta device.

    Also returns the key of each storage. `torch.load` gives only an offset, which it guesses.
    """
    memories: dict[str, torch.UntypedStorage] = {}

    def storage_for(saved: tuple[Any, ...]) -> Any:
        _, kind, key, _, numel = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        blank = torch.UntypedStorage(numel * dtype.itemsize, device="meta")
        memory = memories.setdefault(key, blank)
        return torch.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)

    unpickler: Any = torch._weights_only_unpickler.Unpickler(io.BytesIO(data), encoding="utf-8")
    unpickler.persistent_load = storage_for
    return unpickler.load(), {memory: key for key, memory in memories.items()}


def before_threads_end(callback: Callable[[], None]) -> None:
    """Like `atexit.register`, but while thread pools still take work, as fsspec's drivers need."""
    threading._register_atexit(callback)  # type: ignore[attr-defined]
