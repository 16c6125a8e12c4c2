"""`materialize(source, into=model)` gives every layout the dense twin's bits."""

import copy
import functools
import runpy
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from hypothesis import example, given
from hypothesis import strategies as st
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from twins import assert_same_bits, build_twins, linears, meetings, tiny_config, whole

import shardtensor
from shardtensor import internals
from shardtensor.cli.measure import measured


@functools.cache
def mesh_of(*shape):
    if shape == (2,):
        return DeviceMesh("cpu", [3, 1])
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b", "c")[: len(shape)])


def full(tensor):
    return tensor.full_tensor().detach() if isinstance(tensor, DTensor) else whole(tensor)


def assert_filled(model, dense, compare=assert_same_bits):
    want = dict([*dense.named_parameters(remove_duplicate=False), *dense.named_buffers()])
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        name = name.replace("_checkpoint_wrapped_module.", "").replace("_orig_mod.", "")
        compare(full(tensor), want[name].detach().to(tensor.dtype))


def on_meta(build):
    with torch.device("meta"):
        return build()


INITIALISERS = {
    "normal": nn.init.normal_,
    "truncated": lambda w: nn.init.trunc_normal_(w, a=-1, b=1),
    "read": lambda w: w.uniform_().div_(w.max()),
    "rows": lambda w: w.uniform_()[1::2].zero_(),
    "transposed": lambda w: w.transpose(0, -1).normal_(),
    "computed": lambda w: w.copy_(torch.randn_like(w).sigmoid() * 3),
    "plain": lambda w: w.copy_(torch.arange(w.numel()).view(w.shape)),
}


def fill_one(mesh_shape, dims, shape, initialiser, dtype):
    def build():
        module = nn.ParameterList([torch.empty(shape)])
        INITIALISERS[initialiser](module[0].data)
        return module

    mesh, (source, dense) = mesh_of(*mesh_shape), build_twins(build, lazy=True)
    placements = [
        Replicate() if dim is None else Shard(dim % len(shape)) for dim in dims[: mesh.ndim]
    ]
    blank = torch.empty(shape, dtype=dtype, device="meta")
    model = nn.ParameterList([distribute_tensor(blank, mesh, placements, src_data_rank=None)])
    shardtensor.materialize(source, into=model)
    want = distribute_tensor(dense[0].detach().to(dtype), mesh, placements, src_data_rank=None)
    assert_same_bits(model[0].to_local(), want.to_local())


@given(
    st.sampled_from([(4,), (2, 2), (1, 4), (2, 1, 2), (2,)]),
    st.lists(st.none() | st.integers(0, 2), min_size=3, max_size=3),
    st.lists(st.integers(1, 11), min_size=1, max_size=3),
    st.sampled_from(sorted(INITIALISERS)),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
@example((4,), [1, 0, 0], [5, 3], "read", torch.float32)  # one rank has no part to read
def test_random_meshes_placements_and_initialisers(mesh_shape, dims, shape, initialiser, dtype):
    ranks.run(4, fill_one, mesh_shape, dims, shape, initialiser, dtype)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6, 6) * 0.3)

    def forward(self, x):
        is_spread = isinstance(self.weight, DTensor)
        if is_spread:
            x = DTensor.from_local(x, self.weight.device_mesh, [Replicate()])
        total = (x[:, None, :, None] * self.weight).sum((1, 2))
        return total.full_tensor() if is_spread else total


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.experts = nn.Linear(6, 12), nn.Linear(12, 6), Experts()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("shift", torch.rand(6), persistent=False)

    def forward(self, x):
        return self.last(self.experts(self.down(self.up(self.first(x) + self.shift).tanh())))


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


def expert_parallel(model):
    part = distribute_tensor(
        model.experts.weight, mesh_of(2, 2)["b"], [Shard(0)], src_data_rank=None
    )
    model.experts.weight = nn.Parameter(part)
    return fully_shard(model, mesh=mesh_of(2, 2)["a"])


def wrapped(model):
    model.up, model.down = checkpoint_wrapper(model.up), torch.compile(model.down, backend="eager")
    return model


def ours(model):
    with shardtensor.init(mesh_of(2, 2), lazy=True):
        return Net()


LAYOUTS = {
    "plain": lambda m: m,
    "wrappers": wrapped,
    "ours": ours,
    "allocated": lambda m: fully_shard(Net(), mesh=mesh_of(4)),
    "tensor": lambda m: tensor_parallel(m, mesh_of(4)),
    "fsdp over tensor": lambda m: fully_shard(
        tensor_parallel(m, mesh_of(2, 2)["b"]), mesh=mesh_of(2, 2)["a"]
    ),
    "hybrid": lambda m: fully_shard(m, mesh=mesh_of(2, 2)),
    "placement function": lambda m: fully_shard(
        m, mesh=mesh_of(2, 2), shard_placement_fn=lambda p: Shard(p.dim() - 1)
    ),
    "offload": lambda m: fully_shard(m, mesh=mesh_of(4), offload_policy=CPUOffloadPolicy(False)),
    "experts": expert_parallel,
}


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("name", LAYOUTS)
@on_ranks(4)
def test_each_layout_gets_the_dense_weights_and_trains(name):
    source, dense = build_twins(Net, lazy=True)
    model = LAYOUTS[name](on_meta(Net))
    parameters, before = list(model.parameters()), meetings()
    model.up.weight.group = "a"
    with shardtensor.trace() as record:
        assert shardtensor.materialize(source, into=model) is model
    assert not record.events and meetings() == before
    assert not any(p.is_materialized for p in source.parameters())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.last.weight is model.first.weight and model.up.weight.group == "a"
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in dense.parameters()]
    assert_filled(model, dense)
    for twin in (model, dense):
        twin(torch.linspace(0, 1, 18).view(3, 6)).square().mean().backward()
        torch.optim.SGD(twin.parameters(), 0.1, foreach=False).step()
    assert_filled(model, dense, torch.testing.assert_close)


@pytest.mark.parametrize("rows", [8, 13])
@pytest.mark.parametrize("kind", ["packed", "under another"])
@on_ranks(4)
def test_strided_shards_hold_what_torch_gathers(kind, rows):
    source, dense = build_twins(lambda: nn.Linear(3, rows, bias=False), lazy=True)
    model = on_meta(lambda: nn.Linear(3, rows, bias=False))
    if kind == "packed":
        placements = [Replicate(), internals.StridedShard(0, split_factor=2)]
        part = distribute_tensor(
            dense.weight.detach(), mesh_of(2, 2), placements, src_data_rank=None
        )
        model.weight = nn.Parameter(torch.zeros_like(part))
        assert_same_bits(
            shardtensor.materialize(source, into=model).weight.to_local(), part.to_local()
        )
    else:
        fully_shard(
            parallelize_module(model, mesh_of(2, 2)["b"], ColwiseParallel()),
            mesh=mesh_of(2, 2)["a"],
        )
        dp, tp = mesh_of(2, 2).get_coordinate()
        got = shardtensor.materialize(source, into=model).weight.to_local()
        assert_same_bits(got, dense.weight.chunk(2)[tp].chunk(2)[dp])


@pytest.mark.parametrize("filled", ["none", "some", "all"])
@on_ranks(4)
def test_pipeline_stages_take_their_layers_from_any_source(filled):
    def build():
        return nn.ModuleDict({str(n): nn.Linear(5, 7) for n in range(7)})

    source, dense = build_twins(build, lazy=True)
    shardtensor.materialize({"none": nn.Module(), "some": source["2"], "all": source}[filled])
    layers = on_meta(build)
    stages = [nn.ModuleDict({str(n): layers[str(n)]}) for n in range(dist.get_rank(), 7, 4)]
    assert shardtensor.materialize(source, into=stages) is stages
    for stage in stages:
        assert_filled(stage, dense)


def partial(model):
    local = torch.empty(6, 12, device="meta")
    model.down.weight = nn.Parameter(DTensor.from_local(local, mesh_of(4), [Partial()]))


REFUSED = {
    r"extra\.weight has no counterpart": lambda m: m.add_module("extra", nn.Linear(1, 1)),
    r"shift has shape \(5,\) .* \(6,\)": lambda m: setattr(m, "shift", torch.ones(5)),
    r"down\.weight is placed as Partial": partial,
    r"last\.bias is tied to first\.bias": lambda m: setattr(m.last, "bias", m.first.bias),
}


@pytest.mark.parametrize("message", REFUSED)
@on_ranks(4)
def test_what_does_not_fit_is_refused_before_anything_changes(message):
    source, model = build_twins(Net, lazy=True)[0], on_meta(Net)
    REFUSED[message](model)
    with pytest.raises(shardtensor.ShardError, match=message):
        shardtensor.materialize(source, into=model)
    assert model.up.weight.is_meta
    assert shardtensor.materialize(source) is source


def autoencoder():
    model = linears(4, 4)
    model[1].weight.data = model[0].weight.data
    model[2].weight = nn.Parameter(model[0].weight.t())
    model[3].bias = nn.Parameter(model[0].weight[2])
    return model


@on_ranks(2)
def test_parameters_that_share_memory_go_on_sharing_it():
    source, dense = build_twins(autoencoder, lazy=True)
    model = shardtensor.materialize(source, into=on_meta(autoencoder))
    for twin in (model, dense):
        twin(torch.ones(4)).sum().backward()
        torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_filled(model, dense)


def columns():
    return nn.ParameterList(torch.randn(4, 6).chunk(3, dim=1))


def on_one_memory(*placements):
    local = torch.empty(2, 2, device="meta")
    return nn.ParameterList(DTensor.from_local(local, mesh_of(4), [p]) for p in placements)


@on_ranks(4)
def test_a_tie_through_memory_that_cannot_be_kept_is_refused():
    source, untied = build_twins(autoencoder, lazy=True)[0], build_twins(autoencoder, lazy=True)[0]
    untied[2].weight = nn.Parameter(torch.zeros(4, 4))
    turned = on_meta(autoencoder)
    turned[2].weight = nn.Parameter(turned[0].weight.detach())
    under_fsdp = fully_shard(on_meta(autoencoder)[:2], mesh=mesh_of(4))
    base = torch.zeros(8, 8)
    crossed = nn.ParameterList([base[:, :2], base[:2]])
    for origin, model, message in (
        (source, under_fsdp, "but not in the model"),
        (untied, on_meta(autoencoder), r"2\.weight is tied to"),
        (source, turned, r"2\.weight is tied to"),
        (crossed, on_one_memory(Shard(0), Shard(1)), "cannot be kept"),
    ):
        with pytest.raises(shardtensor.ShardError, match=message):
            shardtensor.materialize(origin, into=model)
        assert all(parameter.is_meta for parameter in model.parameters())

    model = on_one_memory(Shard(0), Shard(0))
    shardtensor.materialize(nn.ParameterList([base[:, :2], base[:, :2]]), into=model)
    assert model[0].to_local().data_ptr() == model[1].to_local().data_ptr()
    source, dense = build_twins(columns, lazy=True)  # these have no element in common
    model = nn.ParameterList(distribute_tensor(p.detach(), mesh_of(4)) for p in on_meta(columns))
    assert_filled(shardtensor.materialize(source, into=model), dense)


def with_table(is_trained):
    model = nn.Module()
    model.register_buffer("table", torch.randn(4, 4))
    model.rows = nn.Parameter(model.table[1:]) if is_trained else nn.Buffer(model.table[1:])
    return model


@pytest.mark.parametrize(("is_trained", "is_parted"), [(True, False), (False, True)])
@on_ranks(4)
def test_ties_with_buffers_are_kept(is_trained, is_parted):
    build = functools.partial(with_table, is_trained)
    (source, dense), model = build_twins(build, lazy=True), on_meta(build)
    shardtensor.materialize(source, into=model.to_empty(device="cpu") if is_parted else model)
    model.rows.data.add_(1), dense.rows.data.add_(1)
    assert_filled(model, dense)
    if is_trained:
        with pytest.raises(shardtensor.MismatchError, match="but not in the model"):
            shardtensor.materialize(source, into=fully_shard(on_meta(build), mesh=mesh_of(4)))
    else:
        source.register_buffer("bits", source.table.view(torch.int32))
        model.register_buffer("bits", torch.empty_like(source.bits))
        with pytest.raises(shardtensor.UnsupportedError, match="cannot be kept"):
            shardtensor.materialize(source, into=model)


def fill_columns():
    dist.destroy_process_group()
    internals.start_fake_process_group(64)
    with shardtensor.init(lazy=True):
        source = nn.ParameterList([torch.randn(8192, 8192).mul_(0.02)])
    mesh, blank = dist.init_device_mesh("cpu", (64,)), torch.empty(8192, 8192, device="meta")
    model = nn.ParameterList([distribute_tensor(blank, mesh, [Shard(1)], src_data_rank=None)])
    with measured() as cost:
        shardtensor.materialize(source, into=model)
    return cost.peak_bytes - model[0].to_local().nbytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_column_shard_needs_little_more_than_its_share():
    ((status, extra),) = ranks.run_doomed(1, fill_columns)
    assert status == "ok" and extra < 64 << 20, extra


@pytest.mark.parametrize("kind", ["mixtral", "new head"])
@on_ranks(4)
def test_pretrained_weights_go_from_their_files_into_a_layout(kind, tmp_path):
    import transformers

    config = tiny_config("mixtral" if kind == "mixtral" else "llama", pad_token_id=0)
    if dist.get_rank() == 0:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    dist.barrier()
    task = "CausalLM" if kind == "mixtral" else "SequenceClassification"
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    dense = auto.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.manual_seed(0)
    source = shardtensor.hf.from_pretrained(auto, tmp_path, dtype=torch.bfloat16, lazy=True)
    model = on_meta(lambda: auto.from_config(copy.deepcopy(source.config)))
    fully_shard(model, mesh=mesh_of(2, 2), shard_placement_fn=lambda p: Shard(p.dim() - 1))
    assert_filled(shardtensor.materialize(source, into=model), dense)
    assert not any(p.is_materialized for p in source.parameters())


def run_example(*arguments):
    sys.argv[1:] = arguments
    script = Path(__file__).parents[2] / "docs" / "examples" / "parallel_llama.py"
    losses = runpy.run_path(str(script), run_name="__main__")["losses"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("options", ["--tp 2", "--pp 2", "--tp 2 --pp 2"])
def test_the_examples_loss_follows_one_process(options):
    ranks.run(4, run_example, "--steps", "4", *options.split())
