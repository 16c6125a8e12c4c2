"""Inside a wrapped forward and backward, the model finds what it would find in one process."""

import copy
import dataclasses
import gc
import io
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from loops import mean_square, sgd_step
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint
from twins import (
    HALF,
    assert_close,
    assert_same_bits,
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    linears,
    mlp,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor


class Tagged(nn.Parameter):
    def doubled(self):
        return self * 2


class Does(nn.Linear):
    def __init__(self, action, width=5):
        super().__init__(width, width)
        self.action = action

    def forward(self, x, *more):
        result = self.action(self, x, *more)
        return super().forward(x) if result is None else result


def acting_twins(action, **options):
    return wrapped_twins(lambda: nn.Sequential(Does(action), Does(action)), **options)


@on_every_device(2)
def test_a_weight_is_one_lasting_parameter_with_the_sharded_ones_attributes():
    seen = []

    def look(module, x):
        module.weight.calls += 1
        seen.append(module.weight)
        assert isinstance(module.weight, Tagged) and not isinstance(module.weight, ShardedTensor)
        assert module.weight is next(module.parameters()) and module.weight.is_leaf
        return x @ module.weight.doubled()

    with shardtensor.init():
        model = Does(look)
        model.weight = Tagged(torch.randn(5, 5))
    model.weight.calls = 0
    model.register_full_backward_pre_hook(lambda *_: None)
    shardtensor.wrap(model)
    for _ in range(2):
        x = batch(0).requires_grad_()
        y = x * 1
        model(y).sum().backward()
    assert seen[0] is seen[1] and model.weight.calls == 2
    assert_same_bits(seen[0] + 0, model.weight)
    assert seen[0].tolist() == model.weight.tolist() and seen[0].grad is model.weight.grad


@on_every_device(2)
def test_a_custom_backward_finds_the_whole_weight_on_the_module():
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module, ctx.weight = module, module.weight
            return x @ module.weight.t()

        @staticmethod
        def backward(ctx, gradient):
            assert ctx.module.weight is ctx.weight and not isinstance(ctx.weight, ShardedTensor)
            return gradient @ ctx.weight, None

    model, dense = acting_twins(lambda m, x: Project.apply(x + m.bias, m))
    backward_twins(model, dense, mean_square)
    assert_same_gradients(model, dense)


@dataclasses.dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    more: object


@pytest.mark.parametrize("policy", [None, HALF], ids=["float32", "bfloat16"])
@on_every_device(2)
def test_inputs_and_outputs_are_the_users_objects(policy):
    made = []

    def action(module, inputs, cache):
        assert {inputs.x.dtype, inputs.more.pair[1].dtype, cache[0].dtype} == {module.weight.dtype}
        cache.append(inputs.x @ module.weight)
        made.append({"last": cache[-1], "inputs": inputs})
        return made[-1]

    model, _ = acting_twins(action, precision=policy)
    x = batch(0)
    inputs, cache = Inputs(x, SimpleNamespace(pair=(1, x))), [x]
    output = model[0](inputs, cache)
    assert output is made[0] and output["last"] is cache[1] and output["inputs"] is inputs
    assert inputs.x is inputs.more.pair[1] is cache[0] is x
    output["last"].sum().backward()
    assert model[0].weight.grad is not None


def in_place(module, x):
    with torch.no_grad():
        module.weight.mul_(0.5)


def swap_and_restore(module, x):
    original, module.weight.data = module.weight.data, module.weight.data.sign()
    result = nn.functional.linear(x, module.weight)
    module.weight.data = original
    return result


def through_parameters(module, x):
    for parameter in module.parameters():
        parameter.data = parameter.data * 0.9 + 0.1


def uncounted(module, x):
    with torch.no_grad():
        nn.functional.batch_norm(batch(0), module.bias, torch.ones(5), training=True)


WRITES = {
    "data": lambda m, x: m.weight.data[4].fill_(0.3) is None or None,
    "another shape": lambda m, x: setattr(m.bias, "data", m.bias.data.mean(0, keepdim=True)),
    **{f.__name__: f for f in (in_place, swap_and_restore, through_parameters, uncounted)},
}


@pytest.mark.parametrize("name", WRITES)
@on_every_device(2)
def test_writes_in_forward_land(name):
    model, dense = acting_twins(WRITES[name])
    if name in ("another shape", "uncounted"):
        frozen_biases(model, dense)
    for _ in range(3):
        for twin in (model, dense):
            mean_square(twin, 0).backward()
    assert_same_state(model, dense)
    assert_same_gradients(model, dense)


@on_ranks(2)
def test_a_write_through_numpy_lands():
    model, dense = acting_twins(lambda m, x: m.bias.detach().numpy().fill(0.25))
    assert_same_bits(model(batch(0)), dense(batch(0)))
    assert_same_state(model, dense)


@on_every_device(2)
def test_writes_in_backward_land():
    def action(module, x):
        result = nn.functional.linear(x, module.weight, module.bias) * 1
        result.grad_fn.register_hook(lambda *_: module.bias.data.add_(1) is None or None)
        return result

    model, dense = acting_twins(action)
    for twin in (model, dense):
        mean_square(twin, 0).backward()
    assert_same_state(model, dense)


def watching_backward(look):
    def action(module, x):
        result = nn.functional.linear(x, module.weight, module.bias) * 1
        result.grad_fn.register_hook(lambda *_: look(module))
        return result

    return action


@on_every_device(2)
def test_weights_kept_for_backward_follow_a_write_after_forward():
    seen = []
    action = watching_backward(lambda module: seen.append(module.bias.tolist()))
    for twin in acting_twins(action, reshard_after_forward=False):
        value = mean_square(twin, 0)
        twin[1].bias.data.add_(1)
        value.backward()
    assert len(seen) == 4 and seen[:2] == seen[2:]


@on_every_device(2)
def test_a_retained_graph_keeps_no_whole_weight():
    memory = []
    action = watching_backward(lambda m: memory.append(StorageWeakRef(m.weight.untyped_storage())))
    value = mean_square(acting_twins(action)[0], 0)
    value.backward(retain_graph=True)
    assert [ref.expired() for ref in memory] == [True, True]


@on_every_device(2)
def test_a_momentum_encoder_follows_in_forward():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = mlp()
            self.key = copy.deepcopy(self.query).requires_grad_(False)

        def forward(self, x):
            for q, k in zip(self.query.parameters(), self.key.parameters(), strict=True):
                k.data = k.data * 0.5 + q.data * 0.5
            return self.query(x) * self.key(x)

    model, dense = wrapped_twins(Pair, units=["query.0", "query.2", "key.0", "key.2"])
    for _ in range(3):
        for twin in (model, dense):
            mean_square(twin, 0).backward()
            torch.optim.SGD(twin.query.parameters(), 0.1).step()
    assert_same_state(model, dense, assert_close)


@pytest.mark.parametrize("row", [0, 4])
@pytest.mark.parametrize("how", ["data", "counted", "on one rank"])
@on_every_device(2)
def test_writes_that_differ_by_rank_raise(how, row):
    def action(module, x):
        with torch.no_grad():
            if how != "on one rank" or dist.get_rank() == 0:
                (module.weight if how == "counted" else module.weight.data)[row] = x[0]

    model, _ = acting_twins(action)
    with pytest.raises(shardtensor.DivergenceError, match=r"0\.weight"):
        model(batch(dist.get_rank()))


@on_every_device(2)
def test_forward_sees_a_write_through_a_reference_from_outside():
    model, dense = acting_twins(lambda *_: None)
    for twin in (model, dense):
        weight = twin[0].weight
        twin[0].register_forward_pre_hook(lambda *_, w=weight: w.data.mul_(2) is None or None)
        mean_square(twin, 0).backward()
    assert_same_state(model, dense)
    assert_same_gradients(model, dense)


@on_every_device(2)
def test_a_write_to_data_that_was_kept_from_forward_lands():
    model, dense = acting_twins(lambda m, x: setattr(m, "kept", m.bias.data))
    for twin in (model, dense):
        twin(batch(0))
        twin[1].kept.zero_()
    assert_same_state(model, dense)


@on_every_device(2)
def test_what_a_bfloat16_forward_leaves_alone_stays_exact():
    def action(module, x):
        module.weight.data = module.weight.data.clamp(-10, 10)
        module.bias.data[0] = 2

    model, dense = acting_twins(action, precision=HALF)
    model(batch(0))
    for layer in dense:
        layer.bias.data[0] = 2
    assert_same_state(model, dense)


@pytest.mark.parametrize("way", ["wrapped", "unwrapped"])
@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("autocasts", [False, True])
@on_every_device(2)
def test_no_copy_of_a_weight_waits_for_backward(autocasts, is_frozen, way):
    memories = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.addmm.default:
                memories.append(StorageWeakRef(args[2].untyped_storage()))
            return op(*args, **(kwargs or {}))

    model, dense = acting_twins(lambda *_: None)
    model = model if way == "wrapped" else shardtensor.unwrap(model)
    inputs = [batch(0).requires_grad_() for _ in range(2)]
    with torch.autocast("cpu", enabled=autocasts):
        with Watch():
            got = model.requires_grad_(not is_frozen)(inputs[0])
        want = dense(inputs[1])
    assert [memory.expired() for memory in memories] == [True, True]
    for output in (got, want):
        output.float().square().sum().backward()
    assert_close(inputs[0].grad, inputs[1].grad)


@on_every_device(2)
def test_backward_lets_go_of_each_unit_and_of_its_whole_gradients():
    model, _ = build_twins(lambda: linears(4))
    shardtensor.wrap(model)
    last, states = model[3].weight, []

    def look(_):
        states.append((model[3].weight is last, last.grad._store.pending_work.whole is None))

    model[0].register_forward_hook(lambda _, args, output: output.register_hook(look) and None)
    mean_square(model, 0).backward()
    assert states == [(True, True)]


@on_every_device(2)
def test_a_model_is_freed_copied_and_pickled_after_training():
    model, dense = acting_twins(in_place)
    mean_square(model, 0).backward()
    mean_square(dense, 0)
    file = io.BytesIO()
    torch.save(model, file)
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    want, reference = dense(batch(0)), weakref.ref(model[0].weight._store)
    for twin in copies:
        assert_close(twin(batch(0)), want)
    del model
    gc.collect()
    gc.collect()
    assert reference() is None


def frozen_biases(*models):
    for layer in (layer for model in models for layer in model):
        layer.bias.requires_grad_(False)


@pytest.mark.parametrize("way", ["twice", "recomputed", "recomputed inside"])
@on_every_device(2)
def test_an_uncounted_write_lands_each_time_that_it_is_made(way):
    def action(module, x):
        def body(x):
            uncounted(module, x)
            return (x @ module.weight).tanh()

        return checkpoint(body, x, use_reentrant=False) if "inside" in way else body(x)

    model, dense = acting_twins(action)
    frozen_biases(model, dense)
    for twin in (model, dense):
        first = twin[0].__call__
        if way == "twice":
            twin.forward = lambda x, first=first: first(first(x))
        elif way == "recomputed":
            twin.forward = lambda x, first=first: checkpoint(first, x, use_reentrant=False)
        for _ in range(3):
            mean_square(twin, 0).backward()
    assert_same_state(model, dense)


@pytest.mark.parametrize("way", ["other values", "on one rank"])
@on_every_device(2)
def test_uncounted_writes_that_differ_by_rank_raise(way):
    def action(module, x):
        if way == "other values" or dist.get_rank():
            with torch.no_grad():
                nn.functional.batch_norm(x, module.bias, torch.ones(5), training=True)

    model, _ = acting_twins(action)
    frozen_biases(model)
    with pytest.raises(shardtensor.DivergenceError, match=r"0\.bias"):
        model(batch(dist.get_rank()))


@on_every_device(2)
def test_an_uncounted_write_lands_beside_a_counted_one():
    model, dense = acting_twins(lambda m, x: in_place(m, x) or uncounted(m, x))
    frozen_biases(model, dense)
    for twin in (model, dense, model, dense):
        mean_square(twin, 0).backward()
    assert_same_state(model, dense)


@on_every_device(2)
def test_a_view_that_forward_has_returned_follows_a_step_and_cannot_be_written_to():
    model, dense = build_twins(lambda: Does(lambda m, x: m.bias[:2]))
    with torch.no_grad():
        views = shardtensor.wrap(model)(batch(0)), dense(batch(0))
        assert type(views[0]) is torch.Tensor
        model.bias.add_(1), dense.bias.add_(1)
        assert_same_bits(*(view + 0 for view in views))
        model(batch(0)).zero_()
    with pytest.raises(shardtensor.UnsupportedError, match="A view of bias"):
        model(batch(0))


VIEWS = {
    "detached": lambda w: w.detach(),
    "of the data": lambda w: w.data.t()[1:],
    "recorded": lambda w: w[1],
}


@pytest.mark.parametrize("name", VIEWS)
@on_every_device(2)
def test_a_view_that_forward_keeps_follows_the_weight_and_holds_no_memory(name):
    model, dense = acting_twins(lambda m, x: setattr(m, "seen", VIEWS[name](m.weight)))
    for _ in range(2):
        backward_twins(
            model, dense, lambda m, rank: mean_square(m, rank) + m[0].seen.square().sum()
        )
        sgd_step(model, dense, lr=0.5)
        assert_close(model[1].seen, dense[1].seen)
        assert model[1].seen.untyped_storage().nbytes() == 0
    assert_same_state(model, dense, assert_close)


def keep_expanded(module, x):
    module.seen = module.weight.detach()[0].expand(5, 5)


def keep_once(module, x):
    if not hasattr(module, "seen"):
        module.seen = module.weight.detach().t()
    return x @ module.seen + x @ module.weight


def decay(module, x):
    module.seen = module.bias
    module.bias.data = module.bias.data * 0.5


@pytest.mark.parametrize("kept", [0, "1MB"])
@pytest.mark.parametrize("action", [keep_expanded, keep_once, decay], ids=lambda f: f.__name__)
@on_ranks(2)
def test_views_and_writes_that_no_torch_function_sees(action, kept):
    torch.compiler.reset()
    model, dense = acting_twins(action, keep_gathered=kept)
    for layer in model if action is not keep_expanded else ():
        layer.forward = torch.compile(layer.forward, backend="aot_eager")
    for _ in range(3):
        for twin in (model, dense):
            mean_square(twin, 0).backward()
            torch.optim.SGD(twin.parameters(), 0.5).step()
        assert_close(model[1].seen, dense[1].seen)
    assert_same_state(model, dense, assert_close)


@on_ranks(2)
def test_a_numpy_array_that_forward_keeps_is_refused():
    model, _ = acting_twins(lambda m, x: setattr(m, "seen", m.bias.detach().numpy()))
    with pytest.raises(shardtensor.UnsupportedError, match=r"numpy array of 0\.bias"):
        model(batch(0))


@on_ranks(2)
def test_memory_that_a_view_still_reads_is_not_used_for_another_unit():
    views = []
    model, dense = build_twins(
        lambda: nn.Sequential(*(Does(lambda m, x: views.append(m.weight[0]), 260) for _ in "abcde"))
    )
    with torch.no_grad():
        shardtensor.wrap(model)(torch.ones(260))
    for view, layer in zip(views, dense, strict=True):
        assert_same_bits(view, layer.weight[0])


@on_every_device(2)
def test_backward_uses_the_values_from_before_a_parameter_got_other_data():
    def action(module, x):
        result = x @ module.weight.t()
        module.weight.data = module.weight.data * 2
        return result

    model, dense = acting_twins(action)
    for twin in (model, dense):
        mean_square(twin, 0).backward()
    assert_same_gradients(model, dense)


@on_every_device(2)
def test_writes_under_a_wider_policy_are_rounded_into_the_shards():
    def action(module, x):
        module.weight.data.clamp_(-0.2, 0.2)
        dist.all_reduce(module.bias.detach())
        statistics = module.bias.detach(), torch.ones_like(module.bias)
        nn.functional.batch_norm(batch(0).to(x.dtype), *statistics, training=True)

    model, dense = acting_twins(action, precision=MixedPrecisionPolicy(torch.float64))
    for twin in (model, dense, model, dense):
        mean_square(twin, 0).backward()
    assert_same_state(model, dense, assert_close)
