import contextlib
import copy
import gc
import subprocess
import sys
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from loops import output_sum, sgd_step
from ranks import on_every_device, on_ranks
from torch import nn
from twins import (
    assert_close,
    assert_cut,
    assert_same_bits,
    assert_same_state,
    backward_twins,
    build_twins,
    mlp,
    no_gather,
    tiny_config,
    whole,
)

import shardtensor
from shardtensor import ShardedTensor


@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert", "t5"])
@on_every_device(2, 3)
def test_real_architectures_get_the_dense_weights_without_a_gather(kind):
    from transformers import AutoModel

    with no_gather():
        model, dense = build_twins(lambda: AutoModel.from_config(tiny_config(kind)))
    assert_cut(model)
    assert_same_state(model, dense)


# Failures that have been reported of other libraries


@on_every_device(2)
def test_init_weights_after_construction_writes():
    def init_weights(module):
        if isinstance(module, nn.Linear):
            module.weight.data.normal_(std=0.02)
            module.weight.data[1].zero_()

    model, dense = build_twins(mlp)
    for twin in (model, dense):
        torch.manual_seed(1)
        twin.apply(init_weights)
    assert_same_state(model, dense)


@on_every_device(2)
def test_the_true_shape_does_not_resize_an_embedding():
    with shardtensor.init():
        embedding = original = nn.Embedding(13, 4)
    if embedding.weight.shape[0] < 13:
        embedding = nn.Embedding(13, 4)
    assert embedding is original
    assert (embedding.weight.size(), embedding.weight.stride(), len(embedding.weight)) == (
        (13, 4),
        (4, 1),
        13,
    )


@on_every_device(3)
def test_the_parameter_count_is_true():
    model, dense = build_twins(mlp)
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in dense.parameters())


@on_every_device(2)
def test_a_parameter_prints_its_shape_and_values_on_one_rank_alone():
    model, dense = build_twins(mlp)
    if dist.get_rank() == 1:
        text = repr(model[0].weight)
        assert "shape=(7, 5)" in text
        assert "sharded over 2 ranks" in text
        assert f"{dense[0].weight[6, 4]:.4f}" in text
        assert "tensor([])" not in text
        assert "holds none" in str(model[0].weight[0])


@on_every_device(2)
def test_an_inherited_constructor_is_left_alone():
    before = nn.Linear.__init__
    with shardtensor.init():

        class Child(nn.Linear):
            pass

        assert isinstance(Child(3, 3).weight, ShardedTensor)
    assert "__init__" not in vars(Child)
    assert Child.__init__ is before
    assert type(Child(3, 3).weight) is nn.Parameter


@on_every_device(2)
def test_the_legacy_tensor_constructor_works():
    def build():
        module = nn.Module()
        module.weight = nn.Parameter(torch.Tensor(5, 3))
        module.register_buffer("nothing", torch.Tensor())
        nn.init.uniform_(module.weight)
        return module

    assert_same_state(*build_twins(build))


@on_every_device(3)
def test_xavier_takes_its_fans_from_the_true_shape():
    def build():
        layer = nn.Conv2d(3, 8, 2)
        nn.init.xavier_uniform_(layer.weight)
        return layer

    assert_same_state(*build_twins(build))


# The context


@on_ranks(2)
def test_nothing_is_left_behind_after_an_exception():
    with pytest.raises(KeyError), shardtensor.init(dtype=torch.float64):
        kept = torch.ones(300, 300)
        with shardtensor.init():
            assert nn.Linear(2, 2).weight.dtype == torch.float64
            raise KeyError
    assert type(nn.Linear(2, 2).weight) is nn.Parameter
    assert torch.get_default_dtype() == torch.float32
    assert not torch.overrides.has_torch_function((kept,))
    assert kept.sum() == 90_000


@on_every_device(2)
def test_init_is_a_decorator_and_can_be_switched_off_inside():
    @shardtensor.init()
    def build():
        with shardtensor.init(enabled=False):
            plain = nn.Linear(2, 2)
        return nn.Sequential(plain, nn.Linear(2, 2))

    for model in (build(), build()):
        assert [isinstance(layer.weight, ShardedTensor) for layer in model] == [False, True]


@on_every_device(2)
def test_dtype_builds_as_the_default_dtype_would():
    with shardtensor.init(dtype=torch.bfloat16):
        model = mlp()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        dense = mlp()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_state(model, dense)


@on_every_device(2)
def test_another_thread_is_not_affected():
    made = []
    with shardtensor.init():
        thread = threading.Thread(target=lambda: made.append(nn.Linear(2, 2)))
        thread.start()
        thread.join()
    assert type(made[0].weight) is nn.Parameter


@on_every_device(1, 4)
def test_odd_shapes_and_dtypes():
    def build():
        values = [
            torch.randn(()),
            torch.randn(0, 3),
            torch.randn(3, 0),
            torch.randn(1, 5),
            torch.randn(5, 3).t(),
        ]
        dtypes = (
            torch.bool,
            torch.int8,
            torch.int64,
            torch.float16,
            torch.complex64,
            torch.float8_e4m3fn,
        )
        values += [(torch.randn(3, 2) * 5).to(dtype) for dtype in dtypes]
        return nn.ParameterList(nn.Parameter(value, False) for value in values)

    model, dense = build_twins(build)
    assert_cut(model)
    assert_same_state(model, dense)
    assert [p.stride() for p in model] == [p.stride() for p in dense]


FACTORIES = {
    "scaled": lambda: torch.randn(301, 299) * 0.02,
    "chain": lambda: (torch.rand(301, 299).sub_(0.5).sigmoid() / 3).to(torch.bfloat16),
    "full": lambda: torch.full((301, 299), 0.25),
    "viewed": lambda: torch.randn(301 * 299).view(301, 299),
    "transposed": lambda: torch.randn(301, 299).t(),
    "initialised": lambda: nn.init.trunc_normal_(torch.empty(301, 299)),
    "partly": lambda: torch.zeros(301, 299).index_fill_(0, torch.tensor([7]), 1.0),
    "summed": lambda: torch.ones(301, 299) + torch.normal(0.0, 2.0, (301, 299)),
    "sliced": lambda: torch.randn(400, 299)[50:],
}


@pytest.mark.parametrize("name", FACTORIES)
@on_ranks(3)
def test_large_factories_become_parameters_and_buffers(name):
    def build():
        module = nn.Module()
        module.register_buffer("buffer", FACTORIES[name]())
        module.weight = nn.Parameter(FACTORIES[name]())
        module.copied = nn.Parameter(torch.empty_like(module.buffer))
        module.copied.data.copy_(FACTORIES[name]())
        return module

    with no_gather():
        model, dense = build_twins(build)
    assert type(model.buffer) is torch.Tensor
    assert_cut(model)
    assert_same_state(model, dense)


@on_every_device(2)
def test_a_parameter_with_a_live_alias_stays_whole_and_shared():
    source = torch.zeros(5, 3)
    with shardtensor.init():
        model = nn.Embedding.from_pretrained(source, freeze=False)
    source[4] = 1
    assert whole(model.weight)[4, 0] == 1
    assert "a plain tensor shares its memory" in shardtensor.summary(model)
    model(torch.tensor([dist.get_rank()])).sum().backward()
    assert whole(model.weight.grad)[:, 0].tolist() == [0.5, 0.5, 0, 0, 0]


@on_every_device(2)
def test_weight_norm_in_a_constructor_has_the_dense_bits():
    assert_same_state(
        *build_twins(lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(16, 16, 9), dim=2))
    )


@on_every_device(2)
def test_subclasses_and_attributes_survive():
    class Tagged(nn.Parameter):
        pass

    with shardtensor.init():
        model = nn.Linear(4, 4)
        model.first = Tagged(torch.ones(4))
        model.second = Tagged(model.weight.detach() * 2)
        model.first.group = "a"
    for parameter in (model.first, model.second, copy.deepcopy(model).first):
        assert isinstance(parameter, Tagged)
        assert isinstance(parameter, ShardedTensor)
    assert model.first.group == "a"


@on_every_device(2)
def test_a_dropped_model_frees_its_memory_without_the_collector():
    gc.disable()
    try:
        with shardtensor.init():
            model = mlp()
        model(torch.ones(1, 5)).sum().backward()
        memory = weakref.ref(model[0].weight.detach().to_local().untyped_storage())
        del model
        build_twins(mlp)  # at a meeting, the ranks learn that none of them is going to read it
        assert memory() is None
    finally:
        gc.enable()


@on_every_device(3)
def test_shard_takes_the_first_ranks_values_and_keeps_the_objects():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.ModuleList([nn.LSTM(3, 5), nn.Linear(5, 4), nn.Linear(5, 4)])
        model[2].weight = model[1].weight
        model.register_buffer("noise", torch.randn(3))
        return model

    model, calls = build(dist.get_rank()), []
    weight = model[1].weight
    weight.register_hook(lambda gradient: calls.append(type(gradient)))
    assert shardtensor.shard(model) is model
    assert weight is model[1].weight is model[2].weight
    assert_cut(model)
    assert_same_state(model, build(0))
    model[1](torch.ones(5)).sum().backward()
    assert calls == [torch.Tensor]


class Aliased(nn.Module):
    """Holds views of its parameters. `flat` is the memory of two, and `apart` overlaps none."""

    def __init__(self):
        super().__init__()
        self.normed = nn.utils.spectral_norm(nn.Linear(5, 5))
        flat, packed = torch.randn(10), torch.randn(31)
        self.weight = nn.Parameter(packed[3:28].view(5, 5))
        self.scale, self.shift = nn.Parameter(flat[:5]), nn.Parameter(flat[5:])
        self.register_buffer("column", self.weight.detach()[:, 1])
        self.register_buffer("apart", packed[28:])
        self.flipped, self.flat = self.weight.data.t(), flat

    def forward(self, x):
        x = self.normed(x) @ self.weight @ self.flipped + self.column
        return (x * self.scale + self.shift).tanh() * self.flat.sum()


@pytest.mark.parametrize("others", ["own seed", "meta"])
@pytest.mark.parametrize("adopt", [shardtensor.shard, shardtensor.wrap])
@on_ranks(2)
def test_views_that_a_module_holds_go_on_following_their_parameter(adopt, others):
    torch.manual_seed(0)
    dense = Aliased()
    torch.manual_seed(dist.get_rank())
    with torch.device("meta" if others == "meta" and dist.get_rank() else "cpu"):
        model = Aliased()
    # `apart` keeps the memory that `weight` was cut from.
    warns = pytest.warns(match="Another tensor uses the memory of weight")
    with contextlib.nullcontext() if model.weight.is_meta else warns:
        adopt(model)
    assert model.weight.to_local().numel() < 25 and type(model.apart) is torch.Tensor
    assert shardtensor.summary(model).count("a plain tensor shares its memory") == 2
    for _ in range(3):
        backward_twins(model.eval(), dense.eval(), output_sum)
        sgd_step(model, dense, lr=0.01)
    assert_same_state(model, dense, assert_close)
    assert_close(model.flipped, dense.flipped)
    assert_close(model.flat, dense.flat)


@on_ranks(2)
def test_an_alias_that_keeps_whole_memory_is_warned_of_and_follows():
    first, second, third = (nn.Linear(4, 4) for _ in range(3))
    _row, flat = first.weight.data[0], torch.zeros(20)
    second.weight.grad, second.bias.grad = flat[:16].view(4, 4), flat[16:]
    with pytest.warns(match="the memory of weight .* keeps all that memory"):
        shardtensor.shard(first)
    first.weight.data.fill_(3)
    assert _row.tolist() == [3] * 4
    with pytest.warns(match="the memory of the gradient of weight"):
        shardtensor.shard(second)
    third(torch.ones(4)).sum().backward()
    third.row = third.weight.data[0]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        shardtensor.shard(third)


@pytest.mark.parametrize("seeds", [0, 1])
@pytest.mark.parametrize("write", [torch.zero_, dist.all_reduce])
@on_every_device(2)
def test_an_uncounted_write_to_an_earlier_view_raises(write, seeds):
    torch.manual_seed(seeds * dist.get_rank())
    model = nn.Linear(4, 4)
    view = model.weight.data
    with pytest.warns(match="Another tensor uses the memory"):
        shardtensor.shard(model)
    assert_same_bits(model.weight, view)  # the first rank's values, as under DDP
    write(view)
    with pytest.raises(shardtensor.UnsupportedError, match="written to since"):
        model.weight.sum()


@pytest.mark.parametrize("adopt", [shardtensor.shard, shardtensor.wrap])
@on_every_device(2)
def test_gradients_from_before_sharding_go_on_following(adopt):
    def build():
        torch.manual_seed(0)
        model, flat = nn.Linear(5, 5), torch.ones(25)
        model.weight.grad, model.bias.grad = flat.view(5, 5), torch.ones(5)
        return model, flat, model.bias.grad

    (model, *held), (dense, *dense_held) = build(), build()
    with pytest.warns(match="the memory of the gradient of weight"):
        adopt(model)
    assert isinstance(model.bias.grad, ShardedTensor)
    for _ in range(2):
        for tensor in held + dense_held:
            tensor.mul_(0.5)
        backward_twins(model, dense, output_sum)
        for pair in zip(held, dense_held, strict=True):
            assert_close(*pair)
        for twin in (model, dense):
            torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_state(model, dense, assert_close)


@on_ranks(2)
def test_a_held_view_with_a_graph_is_refused():
    model = mlp()
    model.transposed = next(model.parameters()).t()
    with pytest.raises(shardtensor.UnsupportedError, match=r"transposed is a view of .* forward"):
        shardtensor.shard(model)
    assert not any(isinstance(parameter, ShardedTensor) for parameter in model.parameters())


@on_ranks(2)
def test_shard_fills_meta_models_from_the_first_rank():
    dense = mlp()
    model = copy.deepcopy(dense).to("meta" if dist.get_rank() else "cpu")
    assert_same_state(shardtensor.shard(model), dense)
    with pytest.raises(shardtensor.UsageError, match="meta device"):
        shardtensor.shard(mlp().to("meta"))


@on_every_device(3)
def test_full_state_dict_is_plain_and_keeps_ties():
    def build():
        model = mlp()
        model.tied = model[0].weight
        return model

    model, dense = build_twins(build)
    state = shardtensor.full_state_dict(model)
    assert state["tied"].data_ptr() == state["0.weight"].data_ptr()
    for name, tensor in dense.state_dict().items():
        assert type(state[name]) is torch.Tensor
        assert_same_bits(state[name], tensor)
    on_one = shardtensor.full_state_dict(model, rank=1)
    assert list(on_one) == (list(state) if dist.get_rank() == 1 else [])
    assert all(torch.equal(tensor, state[name]) for name, tensor in on_one.items())


@on_every_device(2)
def test_summary_shows_each_ranks_bytes():
    with shardtensor.init():
        model = nn.ModuleDict({"[bold]": nn.Linear(4, 3, bias=False)})
    row = shardtensor.summary(model).splitlines()[2]
    assert (
        " ".join(row.split()) == "[bold].weight 3 x 4 float32 sharded over 2 ranks 48 B 32 B 16 B"
    )


@pytest.mark.parametrize("options", [{"dtype": torch.int8}, {"device": "abacus"}, {"mesh": 2}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(shardtensor.UsageError), shardtensor.init(**options):
        pass


def test_importing_is_harmless_and_a_lone_script_is_a_world_of_one():
    script = """
import sys, torch, shardtensor
assert not torch.distributed.is_initialized() and "transformers" not in sys.modules
with shardtensor.init():
    layer = torch.nn.Linear(2, 3)
print(layer.weight.to_local().shape)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "torch.Size([3, 2])\n", "")
