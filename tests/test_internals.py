"""Each use of torch's private API still does what its name says."""

import io
import sys
import zipfile

import pytest
import ranks
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from twins import needs_torchscript

import scripts
import shardtensor
from shardtensor import internals

aten = torch.ops.aten


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return "intercepted"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        with internals.resolving_lazy_bits():
            return torch.tensor([1j]).conj() * 1


def wrapper(*shape, dtype=torch.float32, anchor=None):
    cpu, like = torch.device("cpu"), torch.empty(shape, dtype=dtype)
    anchor = internals.make_anchor(like.nbytes, cpu) if anchor is None else anchor
    return internals.make_wrapper(Wrapper, shape, like.stride(), 0, dtype, cpu, anchor)


def test_wrappers_on_one_anchor_are_aliases():
    anchor = internals.make_anchor(24, torch.device("cpu"))
    first, second = wrapper(2, 3, anchor=anchor), wrapper(6, anchor=anchor)
    assert torch._C._is_alias_of(first, second) and not torch._C._is_alias_of(first, wrapper(6))


def test_wrappers():
    tensor = wrapper(2, 3)
    assert tensor.dim() == "intercepted"
    with internals.without_subclass_functions():
        assert tensor.sum() == -1j
        internals.copy_metadata(tensor, wrapper(4, dtype=torch.complex64))
        internals.set_lazy_bits(tensor, conj=True, neg=False)
        assert (tensor.shape, tensor.dtype, tensor.is_conj()) == ((4,), torch.complex64, True)


def test_outside_user_modes():
    with torch.inference_mode(), torch.device("meta"), internals.outside_user_modes():
        tensor = torch.ones(1)
    assert not (tensor.is_meta or tensor.is_inference())


@ranks.on_ranks(2)
def test_the_scripts_collectives_are_counted_and_ours_are_not():
    shardtensor.shard(torch.ones(4)).full_tensor()
    before = internals.collectives_entered()
    shardtensor.shard(torch.ones(4)).full_tensor()
    assert internals.collectives_entered() == before
    dist.all_reduce(torch.ones(1))
    assert sum(internals.collectives_entered().values()) == sum(before.values()) + 1


def test_a_late_operator_is_neither_cast_nor_counted_again():
    tensor = torch.ones(2, 2)
    with torch.autocast("cpu"), internals.as_in_dispatch():
        assert (tensor.add_(1) @ tensor).dtype is torch.float32
    assert internals.write_count(tensor) == 0


def test_an_optimizers_own_hooks_are_found():
    optimizer = torch.optim.SGD([torch.ones(1)])
    optimizer.register_step_pre_hook(print), optimizer.register_step_post_hook(repr)
    assert [[*hooks.values()] for hooks in internals.step_hooks(optimizer)] == [[print], [repr]]


def test_swapping_keeps_hooks():
    first, second, calls = nn.Parameter(torch.ones(1)), torch.zeros(2, requires_grad=True), []
    first.register_hook(lambda _: calls.append("old"))
    first.register_post_accumulate_grad_hook(lambda _: calls.append("after"))
    with internals.keeping_hooks(first):
        internals.swap_implementations(first, second)
        first.register_hook(lambda _: calls.append("new"))
    first.sum().backward()
    assert (first.shape, calls) == ((2,), ["new", "old", "after"])


def test_reference_counts_tell_a_kept_tensor_and_a_shared_memory():
    tensor = torch.ones(2)
    counts, identity = internals.reference_counts(tensor), internals.memory_id(tensor)
    for share in (lambda t: [t], torch.detach, torch.t):
        other = share(tensor)
        assert internals.reference_counts(tensor) != counts
        del other
    assert internals.memory_id(tensor[1:]) == identity != internals.memory_id(tensor.clone())
    assert internals.tensors_on(tensor.untyped_storage()) == internals.use_count(tensor) == 1


def test_a_node_that_runs_early_and_writes_that_are_not_counted():
    order, leaf = [], torch.ones(1, requires_grad=True)
    first, second = leaf * 2, leaf * 3
    internals.run_early(first.grad_fn)
    first.register_hook(lambda _: order.append(1)), second.register_hook(lambda _: order.append(2))
    with internals.keeping_write_count(second), torch.no_grad():
        second.add_(1)
    with internals.below_autograd(), torch.no_grad():
        second.add_(1)
    (first + second).backward()
    assert order == [1, 2] and not internals.write_count(second) and internals.requires_grad(leaf)


def test_a_tensor_hook_can_be_added_through_its_node():
    middle = torch.ones(1, requires_grad=True) + 1
    internals.add_tensor_hook(middle.grad_fn, lambda gradient: gradient * 3)
    assert torch.autograd.grad(middle * 2, middle)[0] == 6


def test_a_backward_for_chosen_inputs_is_told_apart():
    leaf, seen = torch.ones(1, requires_grad=True), []
    (result := leaf + 1).register_hook(
        lambda _: seen.append(internals.is_backward_for_chosen_inputs())
    )
    torch.autograd.grad(result, leaf), result.backward()
    assert seen == [True, False]


def test_hooks_and_modes_are_found_and_removed():
    module, tables = nn.Identity(), nn.modules.module
    assert not internals.has_forward_hooks(module)
    module.register_forward_hook(lambda *_: None)
    handle = tables.register_module_forward_hook(lambda *_: None, with_kwargs=True)
    internals.remove_global_forward_hook(handle)
    assert internals.has_forward_hooks(module)
    assert handle.id not in tables._global_forward_hooks_with_kwargs
    with FlopCounterMode(display=False), internals.outside_dispatch_modes():
        assert internals.dispatch_mode() is None


def test_counts():
    tensor = torch.ones(2)
    assert (internals.references_in_torch(tensor), internals.tensors_on_memory_of(tensor)) == (0, 1)
    view = tensor[0].zero_()
    assert (internals.references_in_torch(tensor), internals.tensors_on_memory_of(view)) == (1, 2)
    assert internals.write_count(tensor) == internals.plain_write_count(view) == 1
    assert torch.vmap(lambda x: x * internals.is_transformed(x))(tensor).tolist() == [0, 1]


def test_modes_and_transforms():
    def look(x):
        with internals.outside_transforms():
            seen.append(internals.in_transform())
        return x * internals.in_transform()

    seen = []
    assert (torch.vmap(look)(torch.ones(1)), seen) == (1, [False])


def test_operators():
    assert internals.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert internals.is_composite(aten.reshape.default)
    assert not internals.is_composite(aten.view.default)
    assert internals.decompose(aten.square.default, (torch.tensor(3),), {}) == 9
    assert internals.run_generic_kernel(aten.ones_like.default, (torch.tensor(3),), {}) == 1


@pytest.mark.parametrize("accumulates", [False, True])
def test_where_backward_is(accumulates):
    leaf, seen = torch.ones(1, requires_grad=True), {}
    middle = leaf * 2

    def in_the_middle(_):
        seen["middle"] = internals.in_backward(), internals.is_accumulating_gradient()
        seen["will"] = internals.will_accumulate(middle.grad_fn.next_functions[0][0])
        internals.after_backward(lambda: seen.update(after=leaf.grad is not None))

    middle.register_hook(in_the_middle)
    leaf.register_hook(lambda _: seen.update(leaf=internals.is_accumulating_gradient()))
    middle.sum().backward() if accumulates else torch.autograd.grad(middle.sum(), leaf)
    assert seen == {
        "middle": (True, False),
        "will": accumulates,
        "leaf": True,
        "after": accumulates,
    }
    assert not internals.in_backward()


def test_saved_tensor_hooks():
    assert internals.can_hook_saved_tensors() and internals.saved_tensor_hooks() is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.detach):
        internals.push_saved_tensor_hooks(abs, abs)
        assert internals.saved_tensor_hooks() == (abs, abs)
        internals.pop_saved_tensor_hooks()
        assert internals.saved_tensor_hooks() == (torch.clone, torch.detach)
    with torch.autograd.graph.disable_saved_tensors_hooks("no"):
        assert not internals.can_hook_saved_tensors()


def test_the_graph_and_its_hooks():
    leaf, seen, before = nn.Parameter(torch.ones(1)), [], internals.graph_position()
    result = leaf * 2
    assert before == internals.graph_position(result.grad_fn) == internals.graph_position() - 1
    assert not internals.gradient_hooks(leaf) and not internals.post_accumulate_hooks(leaf)
    leaf.register_hook(lambda _: seen.append(internals.running_node().variable))
    handle = leaf.register_post_accumulate_grad_hook(print)
    internals.post_accumulate_hooks(leaf)[handle.id] = lambda _: seen.append(
        internals.backward_id()
    )
    for _ in range(2):
        result.backward(retain_graph=True)
    assert len(internals.gradient_hooks(leaf)) == 1
    assert internals.most_gradient_hooks([torch.ones(1), leaf]) == 1
    assert seen[0] is leaf and seen[1] != seen[3]


def test_plain_data_and_classes():
    class Hiding(nn.Parameter):
        data = None

    tensor = internals.make_subclass(Hiding, torch.ones(1))
    internals.set_plain_data(tensor, torch.zeros(2))
    assert type(tensor) is Hiding and internals.get_plain_data(tensor).tolist() == [0, 0]


def test_what_is_in_force():
    with internals.without_torch_functions(), internals.with_torch_functions():
        assert wrapper(1).dim() == "intercepted"
        assert internals.are_subclass_functions_on()
    with internals.without_subclass_functions():
        assert not internals.are_subclass_functions_on()
    assert internals.no_torch_function is nn.Parameter.__torch_function__
    assert not internals.is_any_autocast_on() and internals.dispatch_mode() is None
    with torch.autocast("cpu"), FlopCounterMode(display=False):
        assert internals.is_any_autocast_on()
        assert isinstance(internals.dispatch_mode(), internals.DispatchMode)


def test_modules():
    from shardtensor.comm import callsite

    lstm, seen = nn.LSTM(1, 1), []
    lstm.register_forward_pre_hook(lambda *_: seen.append(callsite.module_call().f_locals["self"]))
    lstm(torch.ones(1, 1))
    assert seen == [lstm]
    vars(lstm)["weight_ih_l0"] = replacement = torch.ones(4, 1)
    internals.refresh_weight_list(lstm)
    assert lstm._flat_weights[0] is replacement


def test_the_frame_of_a_modules_call():
    def look(*_):
        seen.append(sys._getframe(internals.MODULE_HOOK_DEPTH).f_code)

    module, seen = nn.Identity(), []
    module.register_forward_pre_hook(look)
    module(None)
    assert seen == [internals.MODULE_CALL]


def test_custom_functions_bases_and_bindings():
    class Looking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * internals.in_custom_forward())

    leaf = torch.ones(2, requires_grad=True)
    assert (result := Looking.apply(leaf)).all() and internals.get_grad_fn(result) is result.grad_fn
    with torch.inference_mode():
        assert not internals.in_custom_forward()
    assert internals.base_of(leaf[0]) is leaf is internals.base_of(leaf)
    assert any(getattr(part, "linear", None) is nn.functional.linear for part in internals.BINDINGS)


def test_inputs_move_as_under_ddp_and_a_store_connects_again():
    args, kwargs = internals.move_inputs(
        (1, [torch.ones(1)]), {"a": torch.ones(1)}, torch.device("meta")
    )
    assert args[0] == 1 and args[1][0].is_meta and kwargs["a"].is_meta
    (store := dist.HashStore()).set("key", "value")
    assert internals.connect_again(store).get("key") == b"value"


def test_optimizers_take_their_foreach_path():
    from torch.optim.optimizer import _foreach_supported_types

    from shardtensor import ShardedTensor

    assert ShardedTensor in _foreach_supported_types


def test_memory_tracker():
    tracker = internals.MemoryTracker(["early", "late"])
    with internals.fake_mode():
        assert (torch.empty(1 << 50) + 1).numel() == 1 << 50
    first, second = torch.ones(4), torch.ones(8)
    tracker.add(first, "early")
    tracker.add(first[:2], "late")
    del first
    tracker.add(second, "early")
    tracker.count_as(second, "late")
    tracker.add(third := torch.ones(1), "early")
    assert tracker.now() == {"early": third.nbytes, "late": 32}


def test_whether_the_profiler_is_on():
    assert not internals.is_profiling()
    with torch.profiler.profile():
        assert internals.is_profiling()


@ranks.on_ranks(2)
def test_what_ddp_knows_of_itself():
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    assert internals.is_torchs_ddp(model) and not internals.is_torchs_ddp(model.module)
    assert not internals.is_under_join(model)
    with model.join():
        assert internals.is_under_join(model)


def abort_beside_a_store():
    internals.default_store().set(f"said {dist.get_rank()}", "here")
    assert internals.default_store().get(f"said {1 - dist.get_rank()}") == b"here"
    dist.barrier()
    internals.abort_process_groups()
    return dist.is_initialized()


def test_the_default_group():
    assert ranks.run_afresh(2, abort_beside_a_store) == [False, False]


def test_unpickle_without_values(tmp_path):
    torch.save([torch.ones(3), torch.arange(9, dtype=torch.int16)[5:]], path := tmp_path / "a.bin")
    with zipfile.ZipFile(path) as archive:
        (_, last), keys = internals.unpickle_without_values(archive.read("a/data.pkl"))
        record = archive.read(f"a/data/{keys[last.untyped_storage()]}")
    assert last.is_meta and record[2 * last.storage_offset() :][:4] == bytes([5, 0, 6, 0])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_records_of_a_checkpoint(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint._extension import ZStandard

    def save(name, extensions):
        writer = dcp.FileSystemWriter(tmp_path / name, _extensions=extensions)
        dcp.save({"a": torch.ones(2)}, storage_writer=writer, no_dist=True)
        (place,) = dcp.FileSystemReader(tmp_path / name).read_metadata().storage_data.values()
        return place, (tmp_path / name / place.relative_path).read_bytes()

    place, plain = save("plain", None)
    assert place == internals.checkpoint_place(place.relative_path, 0, len(plain))
    place, compressed = save("compressed", [ZStandard()])
    assert internals.undo_checkpoint_transforms(place, io.BytesIO(compressed)).read() == plain


def test_a_callback_before_threads_end_can_use_a_pool(tmp_path):
    program = (
        "from concurrent.futures import ThreadPoolExecutor; from shardtensor import internals;"
        "pool = ThreadPoolExecutor(); internals.before_threads_end(lambda: pool.submit(print, 7))"
    )
    (script := tmp_path / "script.py").write_text(program)
    assert scripts.finish([scripts.Process(script)]) == ["7\n"]


def add_unseen_offset(x):
    with internals.unseen():
        offset = torch.ones(2, 2).mm(torch.ones(2, 2))
    return x + offset


def test_unseen_work_stays_out_of_modes():
    with FlopCounterMode(display=False) as counter:
        add_unseen_offset(torch.ones(2))
    assert counter.get_total_flops() == 0


@needs_torchscript
def test_unseen_work_stays_out_of_traces():
    graph = str(torch.jit.trace(add_unseen_offset, torch.ones(2)).graph)
    assert "aten::add" in graph and "aten::mm" not in graph


def test_the_compiler_runs_while_it_compiles_and_not_while_its_graph_does():
    seen = []

    def backend(graph, inputs):
        seen.append(internals.is_compiler_running())
        return lambda *args: seen.append(internals.is_compiler_running()) or graph(*args)

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    assert seen == [True, False]


def test_a_joint_graph_pass_gets_the_real_inputs_until_it_is_removed():
    seen, x = [], torch.ones(2, requires_grad=True)
    remove = internals.add_joint_graph_pass(lambda _, inputs: seen.extend(inputs))
    try:
        torch.compile(lambda x: x.sin(), backend="aot_eager")(x)
    finally:
        remove()
    torch.compile(lambda x: x.cos(), backend="aot_eager")(x)
    assert len(seen) == 1 and seen[0] is x
