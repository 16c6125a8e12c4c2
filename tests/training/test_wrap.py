"""What is particular to `wrap()`."""

import pytest
import torch
from loops import mean_square
from ranks import on_every_device, on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from twins import (
    assert_same_gradients,
    assert_same_state,
    backward_twins,
    batch,
    build_twins,
    mlp,
    wrapped_twins,
)

import shardtensor
from shardtensor import ShardedTensor


@on_every_device(2)
def test_weights_are_plain_inside_forward_and_nothing_changes_outside():
    model, dense = build_twins(mlp)
    parameters, seen = dict(model.named_parameters()), []
    model[2].register_forward_pre_hook(
        lambda module, _: seen.append(isinstance(module.weight, ShardedTensor))
    )
    shardtensor.wrap(model)(batch(0))
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2))
    assert all(model.get_parameter(name) is parameter for name, parameter in parameters.items())
    assert_same_state(model, dense)
    shardtensor.unwrap(model)(batch(0))
    assert seen == [False, True]
    assert set(vars(model[0])) == set(vars(dense[0]))


@pytest.mark.parametrize("reshard", [False, True])
@on_every_device(2)
def test_each_unit_is_gathered_once_or_twice_and_ahead_of_its_use(reshard):
    model, _ = wrapped_twins(mlp, reshard_after_forward=reshard)
    mean_square(model, 0).backward()
    before_first = []
    model[0].register_forward_pre_hook(
        lambda *_: before_first.extend(e.name for e in record.events)
    )
    with shardtensor.trace() as record:
        mean_square(model, 0).backward()
    assert before_first == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert sum(event.kind == "gather" for event in record.events) == 6 * (1 + reshard)


@on_every_device(2)
def test_units_can_be_modules_names_classes_or_a_function():
    model, dense = build_twins(mlp)
    for units in ([model[0]], ["2"], nn.Linear, lambda module: module is model[4], []):
        backward_twins(shardtensor.wrap(model, units=units), dense, mean_square)
    assert_same_gradients(model, dense)
    for options in ({"units": [nn.Linear(1, 1)]}, {"units": 3}, {"precision": torch.bfloat16}):
        with pytest.raises(shardtensor.UsageError):
            shardtensor.wrap(model, **options)


@on_ranks(2)
def test_parametrizations_and_recurrent_layers():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.utils.parametrizations.weight_norm(nn.Linear(5, 4))
            self.lstm = nn.LSTM(4, 3)

        def forward(self, x):
            return self.lstm(self.first(x))[0]

    model, dense = wrapped_twins(Model, units=["first", "lstm"])
    for _ in range(2):
        backward_twins(model, dense, mean_square)
    assert_same_gradients(model, dense)
    assert all(isinstance(weight, ShardedTensor) for weight in model.lstm._flat_weights)


@on_every_device(3)
def test_mixed_precision_computes_in_bfloat16_and_keeps_float32_shards():
    model, dense = build_twins(lambda: mlp().append(nn.BatchNorm1d(3).eval()))
    shardtensor.wrap(model, precision=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    output = model(batch(0))
    assert output.dtype == (output @ model[4].weight).dtype == torch.bfloat16
    backward_twins(model, dense, mean_square)
    assert_same_gradients(model, dense, atol=1e-2, rtol=5e-2)
    assert_same_state(model, dense)
    torch.optim.AdamW(model.parameters()).step()


@pytest.mark.filterwarnings("ignore:Using `torch.compile.module.` when there are global hooks")
@pytest.mark.parametrize("how", ["method", "function"])
@on_every_device(2)
def test_a_compiled_block(how):
    class Block(nn.Sequential):
        def forward(self, x):  # after a hook, torch 2.11 compiles no forward of torch's own
            return self[0](x).tanh()

    model, dense = build_twins(lambda: nn.Sequential(*(Block(nn.Linear(5, 5)) for _ in range(2))))
    shardtensor.wrap(model)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    if how == "method":
        model[1].compile(backend=backend)
    else:
        model[1] = torch.compile(model[1], backend=backend)
    for _ in range(3):
        backward_twins(model, dense, mean_square)
    assert len(graphs) == 1, graphs
    assert_same_gradients(model, dense)
