"""Under `shardtensor run`, parameters get no memory until DDP, and the script cannot tell."""

import copy
import functools
import io
import pickle
import random
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from ranks import on_accelerators, on_every_device, on_ranks
from torch import nn
from twins import (
    Project,
    assert_close,
    assert_cut,
    assert_same_bits,
    assert_same_state,
    generator_states,
    needs_torchscript,
    tiny_config,
)

import shardtensor
from shardtensor import DistributedDataParallel, UnsupportedError
from shardtensor.construct.deferral import deferring
from shardtensor.tensor.deferred_storage import is_deferred
from shardtensor.training.unit import UNIT

WIDTH = 260  # a weight is just large enough
BYTES = 4 * WIDTH * WIDTH


def layers(count=2):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(count)))


def rows(like):
    return torch.linspace(-1, 1, 2 * WIDTH).view(2, WIDTH).to(like.device, like.dtype)


def twins(script, seed=0):
    """What a script returns with the deferral, and without. The generators must end alike."""
    torch.manual_seed(seed)
    want, states = script(), generator_states()
    torch.manual_seed(seed)
    with deferring():
        got = script()
    assert all(map(torch.equal, generator_states(), states))
    return got, want


def mapped(value):
    with tempfile.TemporaryDirectory() as folder:
        torch.save(value, file := Path(folder, "state.pt"))
        return torch.load(file, "cpu", mmap=True)


def other_state(model):
    return {name: torch.randn(t.shape, device="cpu") for name, t in model.state_dict().items()}


def assign(parameter, values):
    parameter.data = values


def set_row(weight):
    weight.data[3] = torch.randn(WIDTH)


def tie(model):
    model[1].weight = model[0].weight


def tie_by_memory(model):
    model[1].weight = nn.Parameter(model[0].weight.data)


def change_the_source(model):
    model.load_state_dict(state := other_state(model))
    state["0.weight"].zero_()


class Special(nn.Parameter):
    pass


class Made(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, True)


def remake(model, make):
    model[0].weight = make(model[0].weight.data)
    return type(model[0].weight).__name__.replace("DeferredTensor", "Parameter")


# Each is given a model, and may return what it has read. These leave the weights deferred.
UNSEEN = {
    "normal": lambda m: nn.init.normal_(m[0].weight, std=0.02).shape,
    "xavier on a view": lambda m: nn.init.xavier_uniform_(m[1].weight.data.view(-1, 20)).shape,
    "truncated": lambda m: nn.init.trunc_normal_(m[0].weight, std=1.0).shape,
    "orthogonal": lambda m: nn.init.orthogonal_(m[1].weight).shape,
    "padding row": torch.no_grad()(lambda m: m[0].weight[7].fill_(0).shape),
    "row": lambda m: set_row(m[1].weight),
    "scale": lambda m: m[0].weight.data.mul_(0.3).add_(0.1).shape,
    "scale by a norm": lambda m: m[1].weight.data.div_(m[0].weight.data.norm()).shape,
    "read": torch.no_grad()(lambda m: m[1].weight.abs().max()),
    "like": lambda m: torch.randn_like(m[0].weight),
    "from the other": lambda m: m[0].weight.data.copy_(m[1].weight.data.t().clone()).shape,
    "assign": lambda m: assign(m[0].weight, torch.randn_like(m[0].weight)),
    "cast": lambda m: m.double().float() and None,
    "round": lambda m: m.bfloat16().float() and None,
    "move": lambda m: m.cpu().to(torch.get_default_device()) and None,
    "load": change_the_source,
    "load a file": lambda m: m.load_state_dict(mapped(other_state(m))).missing_keys,
    "load a copy": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict())).missing_keys,
    "freeze": lambda m: m[0].requires_grad_(False).weight.requires_grad,
    "optimizer": lambda m: len(torch.optim.AdamW(m.parameters()).param_groups),
    "tie": tie,
    "remake": lambda m: remake(m, type(m[0].weight)),
}
SEEN = {
    "print": lambda m: repr(m[0].weight),
    "numpy": lambda m: m[1].weight.detach().cpu().numpy().copy().sum(),
    "list": lambda m: m[1].weight.tolist()[1][2],
    "pointer": lambda m: m[0].weight.data_ptr() == m[0].weight.data.data_ptr(),
    "pickle": lambda m: pickle.loads(pickle.dumps(m))[0].weight,
    "forward": lambda m: m(rows(m[0].weight)),
    "autograd": lambda m: m[1].weight.square().sum(),
    "hook": lambda m: m[1].weight.requires_grad_().register_hook(torch.neg) and None,
    "tie by memory": tie_by_memory,
    "transpose in place": lambda m: m[0].weight.data.t_().stride(),
    "subclass": lambda m: remake(m, Special),
    "made subclass": lambda m: remake(m, Made),
    "into a plain one": lambda m: (assign(p := torch.ones(1), m[0].weight.data), p.clone())[1],
    "buffer": lambda m: m.register_buffer("first", m[0].weight.detach().clone()),
}


def run_steps(names):
    model = layers()
    seen = [(UNSEEN | SEEN)[name](model) for name in names]
    return model, seen


def assert_alike(got, want):
    if isinstance(want, torch.Tensor):
        assert_same_bits(got, want)
        assert type(got) is type(want) or is_deferred(got)
    else:
        assert got == want


def take_first_ranks(model):
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)


@on_every_device(3)
def test_generated_scripts_give_ddps_weights_and_generators():
    for number in range(settings().max_examples):
        dice = random.Random(number)
        names = dice.choices([*UNSEEN, *(SEEN if number % 2 else ())], k=dice.randrange(1, 7))
        seed = dist.get_rank() * dice.randrange(2)
        try:
            (model, got), (dense, want) = twins(functools.partial(run_steps, names), seed)
            for pair in zip(got, want, strict=True):
                assert_alike(*pair)
            assert number % 2 or all(is_deferred(layer.weight) for layer in model)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Another tensor uses the memory")
                DistributedDataParallel(model)
            take_first_ranks(dense)
            assert_same_state(model, dense)
            assert [p.requires_grad for p in model.parameters()] == [
                p.requires_grad for p in dense.parameters()
            ]
        except Exception as error:
            raise AssertionError(f"after {names}") from error


@pytest.mark.parametrize("seeds", ["equal", "by rank"])
@on_accelerators(2)
def test_no_device_holds_the_model(seeds, device):
    memory = torch.get_device_module(device)
    for names in ([], *([name] for name in UNSEEN)):
        torch.manual_seed(dist.get_rank() * (seeds == "by rank"))
        shardtensor.shard(torch.ones(1))  # a meeting, at which the last model's shards are freed
        memory.reset_peak_memory_stats()
        before = memory.memory_allocated()
        with deferring(), torch.device(device):
            model = layers(32)
            for at in range(0, len(model), 2):
                for name in names:
                    UNSEEN[name](nn.Sequential(*model[at : at + 2]))
            assert memory.memory_allocated() - before < 5 * BYTES, names
            DistributedDataParallel(model)
        assert memory.max_memory_allocated() - before < 22 * BYTES, names
        del model


@pytest.mark.filterwarnings("ignore:Another tensor uses the memory")  # of the small biases
@on_ranks(2)
def test_equal_logs_send_nothing_and_views_follow():
    def script():
        model = layers()
        return model, model.state_dict(), torch.optim.SGD(model.parameters(), 0.1)

    (model, state, optimizer), (dense, dense_state, dense_optimizer) = twins(script)
    with shardtensor.trace() as record:
        ours = DistributedDataParallel(model)
    assert not record.events
    assert_cut(model)
    for call, stepper in (
        (ours, optimizer),
        (nn.parallel.DistributedDataParallel(dense), dense_optimizer),
    ):
        call(rows(dense[0].weight) * dist.get_rank()).sum().backward()
        stepper.step()
    assert_close(state["0.weight"], dense_state["0.weight"])


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


def through_a_file(script_module):
    torch.jit.save(script_module, stream := io.BytesIO())
    return torch.jit.load(io.BytesIO(stream.getvalue()))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def encoded(_, x):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, batch_first=True)
    with torch.no_grad():
        return nn.TransformerEncoder(layer, 2).eval()(x[None], None, torch.tensor([[False, True]]))


def traced_function(model, x):
    weight = model[0].weight.detach()
    return torch.jit.trace(lambda x: x @ weight, x, check_trace=False)(x)


def projected(model, x):
    Project.apply(x, model[0].weight).sum().backward()
    return model[0].weight.grad


BEFORE_DDP = {
    "save": lambda m, x: saved(m.state_dict())["1.weight"],
    "trace": lambda m, x: through_a_file(torch.jit.trace(m, x))(x),
    "script": lambda m, x: through_a_file(torch.jit.script(m))(x),
    "export": lambda m, x: torch.export.export(m, (x,)).module()(x),
    "compile": lambda m, x: compiled(m)(x),
    "compile a function": lambda m, x: compiled(lambda x: m(x) @ m[1].weight)(x),
    "transform": lambda m, x: torch.vmap(lambda row: row @ m[0].weight)(x),
    "trace a function": traced_function,
    "encoder": encoded,
    "custom function": projected,
    "weight norm": lambda m, x: nn.utils.parametrizations.weight_norm(m[0])(x),
    "share": lambda m, x: torch.tensor(m.share_memory()[0].weight.is_shared()),
}


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*global hooks", "ignore:.*nested tensors"
)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[needs_torchscript] * name.startswith(("trace", "script")))
        for name in BEFORE_DDP
    ],
)
@on_ranks(2)
def test_what_a_script_does_with_its_model_before_ddp(name):
    def script():
        model = layers()
        return model, BEFORE_DDP[name](model, rows(model[0].bias)).detach().clone()

    (model, got), (dense, want) = twins(script)
    assert type(got) is torch.Tensor
    assert_same_bits(got, want)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Another tensor uses the memory")
        DistributedDataParallel(model)
    assert_cut(model)
    assert_same_state(model, dense)


@on_ranks(2)
def test_a_stock_from_pretrained_and_its_twin_are_sharded(tmp_path):
    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 300, "head_dim": 128}
    load = transformers.AutoModelForCausalLM.from_pretrained
    config = tiny_config("llama", **sizes, tie_word_embeddings=True)
    (dense := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(tmp_path)
    dist.barrier()
    with deferring():
        model, reference = load(tmp_path), load(tmp_path)
        assert all(is_deferred(p) for p in model.parameters() if p.nbytes >= 256 << 10)
        other = transformers.AutoModelForCausalLM.from_config(config)  # whose norms are equal
        DistributedDataParallel(model.to("cpu:0"))  # which copies, as accelerate does on CPUs
    for twin in (model, reference):
        assert_cut(twin)
        assert_same_state(twin, dense)
    assert UNIT in vars(reference)  # and not only its backbone, which holds the tied head too
    assert type(other.model.norm.weight) is nn.Parameter


@pytest.mark.parametrize("change", ["tensor", "file"])
@on_ranks(2)
def test_a_mapped_source_that_changes_is_refused(change):
    with tempfile.TemporaryDirectory() as folder, deferring():
        torch.save(other_state(model := layers(1)), file := Path(folder, "state.pt"))
        model.load_state_dict(state := torch.load(file, mmap=True))
        state["0.weight"].add_(1) if change == "tensor" else file.write_bytes(b"")
        with pytest.raises(UnsupportedError, match=r"state\.pt.*--build-whole"):
            model[0].weight.sum()


@on_ranks(2)
def test_a_second_model_waits_through_training_and_an_overwritten_file():
    with tempfile.TemporaryDirectory() as folder, deferring():
        first, second = layers(), layers(3)
        torch.save(want := other_state(second), file := Path(folder, "state.pt"))
        second.load_state_dict(torch.load(file, mmap=True))
        DistributedDataParallel(first)(rows(first[0].bias)).sum().backward()
        torch.optim.SGD(first.parameters(), 0.1).step()
        file.write_bytes(b"")
        assert is_deferred(second[0].weight)
        DistributedDataParallel(second)
    assert_cut(second)
    assert_same_bits(second[2].weight, want["2.weight"])


@on_ranks(2)
def test_without_init_sync_equal_values_pass_and_different_ones_do_not():
    with deferring():
        model = layers(1)
        for _ in range(dist.get_rank()):
            model[0].weight.data.mul_(1)
        DistributedDataParallel(model, init_sync=False)
        (model := layers(1))[0].weight.data.mul_(1 + dist.get_rank())
        with pytest.raises(shardtensor.MismatchError, match=r"different values of 0\.weight"):
            DistributedDataParallel(model, init_sync=False)


@pytest.mark.parametrize("building", [deferring, shardtensor.init])
@on_ranks(2)
def test_attributes_that_are_copied_to_another_parameter_bring_no_values(building):
    with building():
        layer = nn.Linear(WIDTH, WIDTH)
        old, layer.weight = layer.weight, nn.Parameter(torch.ones(WIDTH, WIDTH))
        vars(old)["no_decay"] = True
        vars(layer.weight).update(vars(old))
        assert vars(layer.weight) == {"no_decay": True} and layer.weight.no_decay
        layer.weight.__dict__ = {"group": 1}
        assert vars(layer.weight).pop("group") == 1 and not hasattr(layer.weight, "group")
        DistributedDataParallel(layer)
    assert torch.equal(layer.weight.full_tensor(), torch.ones(WIDTH, WIDTH))
