"""Large factories inside `init()`: nothing reads unfilled memory, and nothing is made whole."""

import cProfile
import pickle
import pstats
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.utils.dlpack import to_dlpack
from twins import assert_cut, assert_same_bits, assert_same_state, build_twins, mlp, tiny_config

import shardtensor
from shardtensor import ShardedTensor, internals

SHAPE = (301, 299)


def doubled(x: torch.Tensor):
    return x * 2


def on_a_thread(x):
    with ThreadPoolExecutor() as pool:
        return pool.submit(torch.flip, x, [0]).result()


def filled_by_a_thread(x):
    thread = threading.Thread(target=lambda: x.numpy().fill(3))
    thread.start()
    thread.join()
    return x


class Raw(nn.Parameter):
    def __new__(cls, data):
        return torch.Tensor._make_subclass(cls, data, True)


READERS = {
    "vmap": torch.vmap(torch.tanh),
    "grad": torch.func.grad(lambda x: x.square().sum()),
    "nested": lambda x: torch.nested.nested_tensor([x, x[1:]]).unbind()[0].clone(),
    "script": lambda x: torch.jit.script(doubled)(x),
    "dlpack": lambda x: torch.from_dlpack(x) * 2,
    "autograd": lambda x: torch.autograd.grad(x.requires_grad_().square().sum(), x)[0],
    "joined": lambda x: torch.cat([x[:, 7:], x.t()[:5].t()], 1),
    "thread": on_a_thread,
    "written by a thread": filled_by_a_thread,
}
if not hasattr(torch.jit, "script"):  # torch 2.16
    del READERS["script"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
@on_ranks(2)
def test_whatever_reads_a_large_tensor_finds_its_values(name):
    def build():
        module = nn.ParameterList([nn.Parameter(READERS[name](torch.randn(SHAPE)))])
        module.register_buffer("buffer", READERS[name](torch.rand(SHAPE)))
        return module

    model, dense = build_twins(build)
    assert type(model.buffer) is torch.Tensor
    assert_same_state(model, dense)


@on_ranks(2)
def test_a_raw_pointer_is_right_or_refused():
    def export(x):
        return to_dlpack(x)

    def build():
        return nn.ParameterList([torch.from_dlpack(to_dlpack(torch.randn(SHAPE))) * 2])

    assert_same_state(*build_twins(build))
    with pytest.raises(RuntimeError, match="data pointer"), shardtensor.init():
        export(torch.randn(SHAPE))


@on_ranks(2)
def test_what_is_left_over_turns_plain_and_keeps_its_aliases():
    with shardtensor.init():
        base = torch.zeros(SHAPE)
        row, parameter = base[3], nn.Parameter(torch.ones(SHAPE))
        model = nn.Linear(*SHAPE[::-1])
        model.weight.data = source = torch.ones(SHAPE)
        model.raw = Raw(torch.full(SHAPE, 2.0))
    assert (type(base), type(row), type(parameter)) == (torch.Tensor, torch.Tensor, nn.Parameter)
    assert row.add_(1).sum() == base.sum() == SHAPE[1]
    assert isinstance(model.raw, Raw) and model.raw.requires_grad and model.raw.min() == 2
    assert_cut(model)
    source.add_(1)
    with pytest.raises(shardtensor.UnsupportedError, match="written to since"):
        model.weight.full_tensor()


def build_beyond_the_address_space(lazy):
    dist.destroy_process_group()
    internals.start_fake_process_group(4096)
    build_twins(mlp)
    with open("/proc/self/statm") as file:
        limit = int(file.read().split()[0]) * resource.getpagesize() + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    with shardtensor.init(lazy=lazy):
        model = nn.Embedding(1 << 20, 1 << 12)
        model.scaled = nn.Parameter(torch.randn(1 << 20, 1 << 12) * 0.02)
        model.weight.data.copy_(torch.rand(1 << 12, 1 << 20).mul_(2).view(1 << 20, -1))
    return [p.to_local().std().item() for p in model.parameters()]


@pytest.mark.parametrize("lazy", [False, True])
def test_no_parameter_is_ever_whole(lazy):
    ((status, spreads),) = ranks.run_doomed(1, build_beyond_the_address_space, lazy)
    assert (status, spreads) == ("ok", pytest.approx([3**-0.5, 0.02], rel=0.01))


@on_ranks(2)
def test_accelerates_empty_weights_stay_on_the_meta_device():
    from accelerate import init_empty_weights

    with shardtensor.init():
        with init_empty_weights():
            empty = nn.Sequential(nn.Linear(3, 3), nn.Linear(*SHAPE))
        after = nn.Linear(3, 3)
    assert all(type(p) is nn.Parameter and p.is_meta for p in empty.parameters())
    assert isinstance(after.weight, ShardedTensor)


def load_with_a_new_head(folder):
    from transformers import AutoModel, AutoModelForSequenceClassification

    if dist.get_rank() == 0:
        AutoModel.from_config(tiny_config("bert")).save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(0)
    dense = AutoModelForSequenceClassification.from_pretrained(folder)
    torch.manual_seed(0)
    model = shardtensor.hf.from_pretrained(AutoModelForSequenceClassification, folder)
    assert_same_state(model, dense)
    assert_same_bits(model.classifier.weight, dense.classifier.weight)
    return list({"classifier.weight", "classifier.bias"})


def test_ranks_whose_sets_have_other_orders_build_the_same(tmp_path):
    outcomes = ranks.run_doomed(2, load_with_a_new_head, tmp_path, hash_seeds=(2, 1))
    assert [status for status, _ in outcomes] == ["ok", "ok"], outcomes
    assert outcomes[0][1] != outcomes[1][1]


class Tagged(torch.Tensor):
    pass


def given_to_a_plain_tensor(x):
    plain = torch.empty(0)
    plain.data = x
    return plain


def written_through_numpy(x):
    x.numpy()[3] = 7
    return x


UNDISPATCHED = {
    "numpy": written_through_numpy,
    "array": lambda x: torch.from_numpy(np.tril(x)),
    "list": lambda x: torch.tensor(x.tolist()),
    "subclass": lambda x: x.as_subclass(Tagged).as_subclass(torch.Tensor),
    "data": given_to_a_plain_tensor,
    "set_": lambda x: torch.empty(0).set_(x),
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "shared": lambda x: x.share_memory_(),
    "storage": lambda x: torch.empty(0).set_(x.untyped_storage()),
    "printed": lambda x: torch.tensor(list(repr(x).encode()), dtype=torch.float32),
    "applied": lambda x: x.apply_(abs),
}


@pytest.mark.parametrize("name", UNDISPATCHED)
@on_ranks(2)
def test_a_call_that_cannot_be_deferred_sees_a_plain_tensor(name):
    model, dense = build_twins(lambda: nn.ParameterList([UNDISPATCHED[name](torch.randn(SHAPE))]))
    assert_same_state(model, dense)
    assert_cut(model)


@on_ranks(2)
def test_rows_as_parameters_take_linear_work():
    def calls(rows):
        with cProfile.Profile() as profile, shardtensor.init():
            nn.ParameterList([nn.Parameter(row) for row in torch.randn(rows, 512).unbind()])
        return pstats.Stats(profile).total_calls

    calls(150)
    assert calls(600) < 5 * calls(150)
