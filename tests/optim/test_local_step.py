"""SGD, Adam and AdamW on plain parts give the bits of the general way, and of one process."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from loops import give_gradients
from ranks import on_ranks, run
from torch import nn
from twins import assert_same_bits, assert_same_state, build_twins, mlp, no_gather, reloaded

from shardtensor import ShardedTensor

OPTIONS = {
    "SGD": {"momentum": [0, 0.9], "nesterov": [False, True], "weight_decay": [0, 0.1]},
    "Adam": {"amsgrad": [False, True], "weight_decay": [0, 0.1]},
    "AdamW": {"amsgrad": [False, True], "betas": [(0.9, 0.999), (0.3, 0.5)]},
}


def build():
    model = nn.Sequential(nn.Linear(37, 11), nn.Linear(3, 1))
    model.gain = nn.Parameter(torch.tensor(0.5))
    return model


def compare(name, options, dtype, resumes):
    (model, dense), (general, _) = (build_twins(lambda: build().to(dtype)) for _ in range(2))
    kind = getattr(torch.optim, name)
    for twin, cls in ((model, kind), (dense, kind), (general, type("Subclass", (kind,), {}))):
        optimizer = cls(twin.parameters(), lr=0.01, **options)
        for step in range(4):
            if resumes and step == 3:
                optimizer.load_state_dict(reloaded(optimizer.state_dict()))
            with no_gather():
                # One parameter gets its state while the others already have theirs.
                give_gradients(twin, step, skip=[1] if step < 2 else [])
                optimizer.step()
    for reference in (general,) if options.get("fused") else (general, dense):
        assert_same_state(model, reference)
        assert_same_bits(model[0].weight.grad, reference[0].weight.grad)


@given(st.sampled_from(list(OPTIONS)), st.data())
def test_a_step_on_the_parts_has_the_same_bits(name, data):
    options = {key: data.draw(st.sampled_from(values)) for key, values in OPTIONS[name].items()}
    options |= data.draw(st.sampled_from([{}, {"foreach": True}, {"fused": True}]))
    options["maximize"] = data.draw(st.booleans())
    if name == "SGD":
        options["nesterov"] &= bool(options["momentum"])
    dtype = data.draw(st.sampled_from([torch.float32, torch.float64, torch.bfloat16]))
    run(3, compare, name, options, dtype, data.draw(st.booleans()))


@on_ranks(2)
def test_a_closure_and_an_interrupt_find_sharded_state():
    (model, _), seen = build_twins(mlp), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def look():
        tensors = optimizer.param_groups[0]["params"][0], *optimizer.state[model[0].weight].values()
        seen.append([isinstance(t, ShardedTensor) for t in tensors if t.dim()])

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch._foreach_lerp_:
                assert type(args[0][0]) is torch.Tensor
                look()
                raise KeyboardInterrupt
            return func(*args, **(kwargs or {}))

    give_gradients(model, 2)
    optimizer.step()
    with pytest.raises(KeyboardInterrupt), Interrupting():
        optimizer.step(look)
    look()
    assert seen == [[True] * 3] * 3
    build_twins(mlp)
