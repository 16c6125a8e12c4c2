"""What cannot work on a sharded model says so by name, and the job goes on."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed as dist
from ranks import on_accelerators, on_ranks
from torch import nn
from twins import (
    assert_same_gradients,
    backward_twins,
    batch,
    both_ways,
    mlp,
    needs_torchscript,
    tanh_blocks,
    twins,
    wrapped_twins,
)

import shardtensor
from shardtensor import UnsupportedError
from shardtensor.interop.ddp import ForTrainers


def goes_on(model, dense, inputs=batch):
    model.zero_grad(), dense.zero_grad()
    backward_twins(model, dense, lambda m, rank: m(inputs(rank)).square().sum())
    assert_same_gradients(model, dense)


@both_ways
@on_ranks(2)
def test_a_sparse_gradient(wrapped):
    model, dense = twins(wrapped, lambda: nn.Sequential(nn.Embedding(9, 5, sparse=True), mlp()))
    loss = model(torch.tensor([1, 2])).sum()
    assert torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0].is_sparse
    with pytest.raises(UnsupportedError, match=r"0\.weight.*sparse=False"):
        loss.backward()
    model[0].sparse = False
    goes_on(model, dense, lambda rank: torch.tensor([rank, 4]))


@both_ways
@on_ranks(2)
def test_zero_redundancy_optimizer(wrapped):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, dense = twins(wrapped, tanh_blocks)
    goes_on(model, dense)
    with pytest.raises(UnsupportedError, match=r"ZeroRedundancyOptimizer.*optimizer_class"):
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1).step()
    with pytest.raises(UnsupportedError, match="ZeroRedundancyOptimizer"):
        ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.SGD, parameters_as_bucket_view=True, lr=1
        )
    goes_on(model, dense)


@needs_torchscript
@on_ranks(2)
def test_a_torchscript_module_unless_it_has_no_parameters():
    model = copy.deepcopy(dense := tanh_blocks())
    plain, model[1] = model[1], torch.jit.script(model[1])
    for enter in (shardtensor.shard, shardtensor.wrap, shardtensor.DistributedDataParallel):
        with pytest.raises(UnsupportedError, match="1 is a TorchScript module"):
            enter(model)
    assert all(type(p) is nn.Parameter for p in model.parameters())
    frozen = nn.Sequential(tanh_blocks(), torch.jit.script(nn.Linear(5, 5).requires_grad_(False)))
    shardtensor.wrap(frozen, ignored_params=frozen[1].parameters())(batch(0)).sum().backward()
    model[1], plain[1] = plain, torch.jit.script(nn.Tanh())
    goes_on(shardtensor.DistributedDataParallel(model), dense)


@needs_torchscript
@both_ways
@on_ranks(2)
def test_tracing_and_scripting(wrapped):
    model, dense = twins(wrapped, tanh_blocks)
    with pytest.raises(UnsupportedError, match=r"trace.*full_state_dict"):
        torch.jit.trace(model, batch(0))
    with (
        pytest.raises(UnsupportedError, match=r"jit\.script")
        if wrapped
        else contextlib.nullcontext()
    ):
        assert torch.equal(torch.jit.script(model)(batch(0)), dense(batch(0)))
    goes_on(model, dense)
    with shardtensor.gathered(model, only_rank=0):
        if dist.get_rank() == 0:
            assert torch.equal(torch.jit.trace(model, batch(0))(batch(1)), dense(batch(1)))
    with shardtensor.gathered(shardtensor.unwrap(model).requires_grad_(False)):
        assert torch.equal(torch.jit.trace(model, batch(0))(batch(1)), dense(batch(1)))


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@both_ways
@on_ranks(2)
def test_one_graph_around_gathers(wrapped):
    torch.compiler.reset()
    model, dense = twins(wrapped, tanh_blocks)
    for whole in (model, lambda x: model(x) * 2):
        with pytest.raises(UnsupportedError, match=r"fullgraph=True.*each block"):
            torch.compile(whole, backend="eager", fullgraph=True)(batch(0))
    for block in model if wrapped else ():  # the remedy
        block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
    goes_on(model, dense)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 5)

    def forward(self, x):
        return self.layer(x).tanh()


@on_ranks(2)
def test_a_block_that_compiles_itself_to_one_graph_is_not_refused():
    torch.compiler.reset()
    model, dense = wrapped_twins(lambda: nn.Sequential(Block(), Block()))
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    goes_on(model, dense)


@on_ranks(2)
def test_a_head_that_is_added_after_a_trainer_has_run():
    model = ForTrainers(tanh_blocks()).module.append(nn.Linear(5, 2))
    with pytest.raises(UnsupportedError, match="plain trainable"):
        model(batch(0))


@on_ranks(2)
def test_float8_gathers_of_torchao():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def build(gathers):
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=gathers, emulate=True)
        return convert_to_float8_training(nn.Sequential(nn.Linear(16, 16)), config=config)

    for refused in (
        lambda: shardtensor.wrap(build(True)),
        lambda: wrapped_twins(lambda: build(True)),
    ):
        with pytest.raises(UnsupportedError, match="enable_fsdp_float8_all_gather=False"):
            refused()
    goes_on(*wrapped_twins(lambda: build(False)), lambda rank: torch.full((16, 16), 1.0 + rank))


@on_ranks(2)
def test_a_graphed_module():
    model = tanh_blocks()
    model[2].forward = mock.Mock(__module__="torch.cuda.graphs")
    with pytest.raises(UnsupportedError, match="2 has been through make_graphed_callables"):
        shardtensor.DistributedDataParallel(model)


@both_ways
@on_accelerators(2)
def test_a_capture(wrapped, device):
    model, dense = twins(wrapped, tanh_blocks, device=device)
    x, module = batch(0).to(device), torch.get_device_module(device)
    with mock.patch.object(module, "is_current_stream_capturing", lambda: True):
        for use in (lambda: model(x), model[0][0].weight.full_tensor):
            with pytest.raises(UnsupportedError, match="CUDA graph"):
                use()
    goes_on(model, dense, lambda rank: batch(rank).to(device))


def compile_to_reduce_overhead():
    from torch._inductor import compile_fx, config

    asked = []

    def backend(graph, _inputs, config_patches, **_):
        asked.append(config_patches.get("triton.cudagraphs", config.triton.cudagraphs))
        return graph.forward

    model, dense = wrapped_twins(tanh_blocks)
    for block in model:
        block.forward = torch.compile(block.forward, mode="reduce-overhead")
    with (
        mock.patch.object(compile_fx, "compile_fx", backend),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        goes_on(model, dense)
        ours = list(asked)
        torch.compile(nn.Linear(5, 5).forward, mode="reduce-overhead")(batch(dist.get_rank()))
    assert any("without CUDA graphs" in str(warning.message) for warning in caught)
    # The first block's input needs no gradient. The other two share their code.
    assert ours == [False, False] and asked[-1] is True


def test_reduce_overhead_compiles_gathered_weights_without_cuda_graphs():
    ranks.run_afresh(2, compile_to_reduce_overhead)
