"""The whole, plain parameter that a wrapped module holds in forward and backward.

[Note: unsharded parameters]
Model code expects `self.weight` to be one object that has attributes and takes writes, while
kernels need plain memory. So each sharded parameter has one lasting `UnshardedParameter`, which
shares its attribute dictionary. For a call it is given gathered memory and takes the sharded one's
place in the module; afterwards, whatever is done to it is done to the sharded one.

Writes cost nothing to look for: autograd counts those in place, and `.data` is a property here.
Only after such a sign are values compared, and what has changed is carried over to the shard.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardtensor import internals, layout
from shardtensor.errors import UnsupportedError
from shardtensor.layout import Window
from shardtensor.tensor import digest
from shardtensor.tensor.assign import set_data
from shardtensor.tensor.operands import replace
from shardtensor.tensor.sharded_tensor import (
    ShardedTensor,
    StandIn,
    behind,
    plain_class,
    user_attributes,
)


class Slot(NamedTuple):
    """A parameter's place. What it holds is looked up at each call, since it may be replaced."""

    owner: nn.Module
    name: str


def _of_sharded(name: str) -> Any:
    """A property that is the sharded parameter's."""

    def get(self: StandIn) -> Any:
        # The compiler looks at the gradients of its inputs, and cannot trace a sharded one.
        return None if torch.compiler.is_compiling() else getattr(self.sharded, name)

    return property(get, lambda self, value: setattr(self.sharded, name, value))


class _Lasting(StandIn):
    __slots__ = ("_aliases", "_before", "_is_rebound")
    _before: Tensor | None
    _aliases: "list[weakref.ref[Tensor]]"
    _is_rebound: bool

    grad = _of_sharded("grad")
    register_hook = _of_sharded("register_hook")
    register_post_accumulate_grad_hook = _of_sharded("register_post_accumulate_grad_hook")


class UnshardedParameter(_Lasting):
    """See [Note: unsharded parameters]."""

    __slots__ = ()

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        # Its history only leads to the sharded parameter, but the compiler must know of it.
        return not torch.compiler.is_compiling() or self.grad_fn is None

    @property
    def data(self) -> Tensor:
        alias = self._expose()
        self._aliases.append(weakref.ref(alias))
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        if isinstance(values := behind(values), ShardedTensor):
            values = values.full_tensor().detach()
        before = internals.get_plain_data(self) if self._before is None else self._before
        internals.set_plain_data(self, values)
        self._before, self._is_rebound = before, True

    def detach(self) -> Tensor:
        if self.is_cpu and not torch.compiler.is_compiling():
            self._expose()  # numpy can write to the result without being counted
        return super().detach()

    def numpy(self, *, force: bool = False) -> Any:
        self._expose()
        return super().numpy(force=force)

    def requires_grad_(self, requires_grad: bool = True) -> "UnshardedParameter":
        self.sharded.requires_grad_(requires_grad)
        with internals.without_torch_functions():
            link([self])
        return self

    # Autograd would refuse, since to it this is no leaf.
    requires_grad = property(Tensor.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type, attr-defined]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def _plain(self) -> Tensor:
        plain = nn.Parameter(internals.get_plain_data(self).clone(), self.requires_grad)
        vars(plain).update(user_attributes(self))
        return plain

    def _expose(self) -> Tensor:
        values = internals.get_plain_data(self)
        if self._before is None:
            self._before = values.clone()
        return values


class _Recurrent(UnshardedParameter):
    """The weight of an RNN, which `flatten_parameters()` would move out of the gathered memory."""

    __slots__ = ()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with internals.without_subclass_functions():
            if func is internals.flatten_rnn_weights:
                return args[0][0].new_empty(0)
            if all(issubclass(kind, _Recurrent) for kind in types):
                return func(*args, **(kwargs or {}))
            args, kwargs = replace(_Recurrent, lambda w: w.as_subclass(Tensor), args, kwargs or {})
        return func(*args, **kwargs)  # the other subclass has its turn


class _Resharded(_Lasting):
    """The same object between calls, for code that has kept it."""

    __slots__ = ()
    data = _of_sharded("data")

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = replace(_Resharded, behind, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if func is getattr(Tensor, name, None) and name in vars(ShardedTensor):
            func = getattr(ShardedTensor, name)
        return func(*args, **kwargs)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(self.sharded)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.sharded, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.sharded.__reduce_ex__(protocol)


@functools.cache
def _class_like(kind: type[_Lasting], plain: type) -> type[_Lasting]:
    """A class of this `kind` for a parameter whose own class is `plain`."""
    if plain in (Tensor, nn.Parameter):
        return kind
    return type(f"Unsharded{plain.__name__}", (kind, plain), {})


_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_write_count = internals.plain_write_count


class Member:
    """One parameter of a unit. Call its methods `outside_user_modes`."""

    def __init__(self, parameter: ShardedTensor, number: int) -> None:
        self.parameter, self.number = parameter, number
        self.slots: list[Slot] = []
        # The section of its unit that it is gathered with, and its offset in that one's buffer.
        self.place: tuple[Any, int] = None, 0
        self._resharded_class = _class_like(_Resharded, plain_class(parameter))
        unsharded = internals.make_subclass(self._resharded_class, parameter._store.allocate(0))
        unsharded.__dict__, unsharded.sharded = vars(parameter), parameter
        unsharded._before, unsharded._aliases, unsharded._is_rebound = None, [], False
        self.unsharded: Any = unsharded
        # Autograd's count of writes, and the storage's version, as of the last look.
        self._writes = self.version = 0

    def describe(self, slots: list[Slot], compute_dtype: torch.dtype | None) -> None:
        """Take note of how the parameter lies now."""
        self.slots, self.compute_dtype = slots, compute_dtype
        is_recurrent = any(isinstance(owner, nn.RNNBase) for owner, _ in slots)
        kind = _Recurrent if is_recurrent else UnshardedParameter
        self._whole_class = _class_like(kind, plain_class(self.parameter))
        self._entries: list[tuple[Any, str]] = [(owner._parameters, name) for owner, name in slots]
        self.store, self.window = self.parameter._store, self.parameter._window
        self.cuts, self.sharding = self.store.cuts, self.store.sharding
        self.is_gathered = self.store.whole is not None
        self._nothing = self.store.allocate(0, compute_dtype)

    def put_up(self, values: Tensor, before_read: Callable[[Any], None]) -> None:
        unsharded, store = self.unsharded, self.store
        if _write_count(unsharded) != self._writes:
            self._writes = _write_count(unsharded)
            raise UnsupportedError(
                f"A view of {store.name} from an earlier forward was written to after that call, "
                "when it no longer shared the parameter's memory. Write to the parameter itself."
            )
        unsharded.__class__ = self._whole_class
        internals.set_plain_data(unsharded, values)
        self.version = store.digest.version
        store.set_pending_work(before_read)
        for table, name in self._entries:
            table[name] = unsharded

    def take_down(self) -> None:
        unsharded = self.unsharded
        self.store.set_pending_work(None)
        for table, name in self._entries:
            if table.get(name) is unsharded:
                table[name] = self.parameter
        if unsharded._aliases:
            for alias in (reference() for reference in unsharded._aliases):
                if alias is not None and not self.store.is_resident:
                    self.store.watch_former_alias(alias)
            unsharded._aliases.clear()
        # Someone else's saved-tensor hooks, or a view, may still read it without asking us.
        if not internals.references_in_torch(unsharded):
            internals.set_plain_data(unsharded, self._nothing)
        unsharded.__class__ = self._resharded_class
        self._writes = _write_count(unsharded)
        if unsharded._before is not None:
            unsharded._before, unsharded._is_rebound = None, False

    def write_count(self) -> int:
        """Autograd's count of the writes to either object."""
        return _write_count(self.unsharded) + _write_count(self.parameter)

    @property
    def is_rebound(self) -> bool:
        return self.unsharded._is_rebound

    @property
    def may_be_written(self) -> bool:
        return self.unsharded._before is not None or _write_count(self.unsharded) != self._writes

    @property
    def was_written_elsewhere(self) -> bool:
        """Whether the sharded parameter has changed behind the back of this call."""
        return self.store.digest.version != self.version or self.parameter._store is not self.store

    def keep_writes(self, whole: Tensor, *, is_last: bool) -> bool:
        """Carry writes over to the shard, given the flat `whole` that was gathered for it."""
        unsharded, store = self.unsharded, self.store
        now, before = internals.get_plain_data(unsharded), unsharded._before
        is_counted, self._writes = _write_count(unsharded) != self._writes, _write_count(unsharded)
        fits = (now.shape, now.device) == (self.window.shape, store.device)
        if not (fits and (self.compute_dtype or now.dtype == store.dtype)):
            if is_last:
                set_data(self.parameter, now.to(store.dtype) if self.compute_dtype else now)
            return is_last
        if before is not None and not is_last:
            unsharded._before = now.clone()
        if before is not None and not is_counted and have_same_bits(before.to(now.dtype), now):
            return False
        gathered = layout.lay(self.window_as(whole.dtype), whole)
        if not now.is_set_to(gathered):
            whole = whole.to(now.dtype, copy=True)
            layout.lay(self.window_as(now.dtype), whole).copy_(now)
        self.keep_own_part(whole)
        store.record("a write in forward", self.window, digest.of_values(now, exact=True))
        self.version = store.digest.version
        return True

    def keep_own_part(self, whole: Tensor) -> None:
        """Copy what differs, so that what a bfloat16 forward has left alone stays exact."""
        store = self.store
        own = store.buffer if store.whole is None else store.whole
        new = whole if store.is_resident else whole[store.start : store.stop]
        if self.compute_dtype:
            new = torch.where(new != own.to(self.compute_dtype), new, own)
        own.copy_(new)

    def window_as(self, dtype: torch.dtype) -> Window:
        window = self.window
        return Window(window.shape, window.stride, window.offset, dtype, window.conj, window.neg)


def have_same_bits(first: Tensor, second: Tensor) -> bool:
    if not internals.computes_values():
        return True
    if first.is_complex():
        first, second = (torch.view_as_real(t.resolve_conj()) for t in (first, second))
    a, b = first.view(_WORDS[first.itemsize]), second.view(_WORDS[first.itemsize])
    is_long = a.is_cpu and a.numel() > 1024  # where numpy's loop is several times faster
    return bool((a.numpy() == b.numpy()).all()) if is_long else torch.equal(a, b)


def link(parameters: Sequence[Any], on_backward: Any = None) -> None:
    """Make gradients of unsharded parameters flow to the sharded ones, if those want any."""
    trained = [unsharded for unsharded in parameters if unsharded.sharded.requires_grad]
    for unsharded in parameters if len(trained) < len(parameters) else ():
        if unsharded.requires_grad and not unsharded.sharded.requires_grad:
            unsharded.detach_()
    if trained:
        with torch.inference_mode(False):  # which turns autograd on, too
            _Link.apply(trained, on_backward, *[unsharded.sharded for unsharded in trained])


class _Link(torch.autograd.Function):
    """Returns the lasting objects themselves, which makes this node their history."""

    @staticmethod
    def forward(
        ctx: Any, unsharded: list[Tensor], on_backward: Any, *parameters: ShardedTensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.on_backward, ctx.parameters = on_backward, parameters
        return tuple(unsharded)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        wholes = [g if g is None or g.layout is torch.strided else g.to_dense() for g in gradients]
        if ctx.on_backward is not None:
            ctx.on_backward(ctx.parameters, wholes, ctx.next_functions)
        return None, None, *wholes
