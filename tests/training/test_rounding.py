"""Under a bfloat16 policy, writes and saves in forward have the shards' own precision, or raise."""

import copy
import io

import pytest
import torch
from ranks import on_every_device, on_ranks
from torch import nn
from twins import (
    HALF,
    assert_close,
    assert_same_bits,
    assert_same_state,
    batch,
    build_twins,
    generator_states,
    wrapped_twins,
)

import shardtensor


class Pair(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.query = action, nn.Linear(5, 5)
        self.key = nn.Linear(5, 5).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            self.result = self.action(self.key.weight, self.query.weight)
        return self.query(x) + self.key(x)


def pair_twins(action, units=()):
    return wrapped_twins(lambda: Pair(action), units=list(units), precision=HALF)


EXACT = {
    "data": lambda k, q: k.data.mul_(0.999).add_(q.data, alpha=0.001),
    "in place": lambda k, q: k.mul_(0.999).add_(q, alpha=0.001),
    "operator": lambda k, q: k.__imul__(0.999),
    "foreach": lambda k, q: torch._foreach_lerp_([k], [q], 0.001),
    "assigned": lambda k, q: setattr(k, "data", k.data * 0.999 + q.data * 0.001),
    "copied": lambda k, q: k.copy_(nn.functional.normalize(k.data)),
    "view": lambda k, q: k.detach().t()[1:].lerp_(q.t()[1:], 0.001),
    "item": lambda k, q: k.__setitem__(0, 0.1234),
    "computed": lambda k, q: k.copy_(k * 0.999 + q * 0.001),
    "widened": lambda k, q: k.copy_((k.detach().clone().mul_(0.999) + q * 0.001).float()),
    "masked": lambda k, q: setattr(k, "data", torch.ones(5, 5).tril() * k),
    "rows": lambda k, q: k.__setitem__(rows := torch.tensor([0, 3]), k[rows] * 0.999),
    "restored": lambda k, q: (kept := k.data.clone(), k.zero_(), k.data.copy_(kept)),
    "joined": lambda k, q: setattr(k, "data", torch.cat([k.data[1:], torch.zeros(1, 5)])),
    "signs": lambda k, q: (
        kept := k.data.clone(),
        setattr(k, "data", k.sign()),
        k.data.copy_(kept),
    ),
    "stacked": lambda k, q: k.copy_(torch.stack([k, q]).mean(0)),
    "stacked and mixed": lambda k, q: k.copy_(torch.cat([k, q])[2:7] * 0.999),
    "initialised": lambda k, q: nn.init.constant_(k, 0.1234567),
    "a changed operand": lambda k, q: (
        t := k * (m := torch.ones(5, 5)),
        m.data.zero_(),
        k.copy_(t),
    ),
    "large": lambda k, q: k.mul_(-1.5),
}


@pytest.mark.parametrize("units", [[], ["key"]], ids=["own unit", "another unit"])
@pytest.mark.parametrize("name", EXACT)
@on_every_device(2)
def test_small_writes_reach_the_shards_and_forward(name, units):
    model, dense = pair_twins(EXACT[name], units)
    for _ in range(3):
        got, want = model(batch(0)), dense(batch(0))
        got.sum().backward()
        assert got.dtype == torch.bfloat16
        assert_close(got.float(), want, atol=0.05, rtol=0.05)
    assert_same_state(model, dense, assert_close, atol=1e-6, rtol=0)


ROUNDED = {
    "noise": lambda k, q: k.copy_(nn.functional.dropout1d(k)),
    "a changed result": lambda k, q: (t := k * 2, t.data.t().zero_(), k.copy_(t)),
    "by a kernel": lambda k, q: nn.functional.embedding(torch.tensor([0]), k, max_norm=0.01),
}


@pytest.mark.parametrize("name", ROUNDED)
@on_every_device(2)
def test_a_write_of_rounded_values_raises_and_changes_nothing(name):
    model, dense = pair_twins(ROUNDED[name])
    with pytest.raises(shardtensor.UnsupportedError, match=r"key\.weight"):
        model(batch(0))
    assert_same_state(model, dense)


@pytest.mark.parametrize("draw", [nn.functional.gumbel_softmax, nn.functional.dropout])
@on_every_device(2)
def test_a_buffer_gets_the_noise_that_forward_has_used(draw):
    def record(key, _):
        sample = draw(key) * 2
        return sample.tolist(), generator_states(), torch.empty(5, 5).copy_(sample).tolist()

    model, _ = pair_twins(record)
    model(batch(0))
    used, states, recorded = model.result
    assert used == recorded and all(map(torch.equal, states, generator_states()))


@on_ranks(2)
def test_a_save_from_inside_forward_is_exact():
    def save(key, _):
        file = io.BytesIO()
        torch.save([key, key.detach()[1]], file)
        loaded = torch.load(io.BytesIO(file.getvalue()))
        buffer = torch.empty(5, 5).copy_(key)
        return *loaded, copy.deepcopy(key), model.key.state_dict()["weight"], buffer

    model, dense = pair_twins(save)
    model(batch(0))
    want = dense.key.weight
    for pair in zip(model.result, (want, want[1], want, want, want), strict=True):
        assert_same_bits(*pair)


@on_every_device(2)
def test_what_is_computed_from_data_meets_activations():
    class Signs(nn.Linear):
        def forward(self, x):
            zeros = self.weight.data.new(5).zero_() + nn.Parameter(self.bias[:]) * 0
            return torch.einsum("bi,ji->bj", x, self.weight.data.sign()) + self.bias.data + zeros

    model, dense = build_twins(lambda: Signs(5, 5))
    got = shardtensor.wrap(model, precision=HALF)(batch(0))
    assert type(got) is torch.Tensor
    assert_same_bits(got, dense.bfloat16()(batch(0).bfloat16()))


@on_ranks(2)
def test_a_compiled_function_takes_rounded_weights_and_their_views():
    class Calls(nn.Linear):
        def forward(self, x):
            return compiled(x, self.weight.t(), self.bias)

    torch.compiler.reset()
    compiled = torch.compile(lambda x, w, b: x @ w + b, backend="aot_eager", fullgraph=True)
    model, dense = build_twins(lambda: Calls(5, 5))
    shardtensor.wrap(model, precision=HALF)(batch(0)).sum().backward()
    dense.bfloat16()(batch(0).bfloat16()).sum().backward()
    assert_close(model.weight.grad, dense.weight.grad.float())
