"""The shape of the package, and what earlier releases have stored."""

import ast
import graphlib
import pickle
from pathlib import Path

import operator_table
import torch
from loops import output_sum
from ranks import on_ranks
from twins import assert_close, assert_same_gradients, backward_twins, batch, mlp

import shardtensor
from shardtensor.tensor import dispatch

PACKAGE = Path(shardtensor.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"
# From the bottom up.
LAYERS = [
    "errors",
    "internals",
    "layout",
    "memory",
    "rng",
    "deferred",
    "comm",
    "progress",
    "tensor",
    "construct",
    "training",
    "optim",
    "checkpoint",
    "interop",
    "cli",
]


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shardtensor"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


def test_imports_point_down():
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).with_suffix("").parts
        for target in imports_of(file) if own[0] in LAYERS else ():
            if target[0] in LAYERS:
                assert LAYERS.index(target[0]) <= LAYERS.index(own[0]), (file, target)
            if target[1:2] == ["rules"]:
                assert "rules" in own or own == ("tensor", "__init__"), (file, target)


def test_no_files_import_each_other_in_a_circle():
    def module_of(parts):
        is_file = PACKAGE.joinpath(*parts).with_suffix(".py").is_file()
        return tuple(parts) if is_file or PACKAGE.joinpath(*parts).is_dir() else tuple(parts[:-1])

    graph = {}
    for file in PACKAGE.rglob("*.py"):
        own = file.relative_to(PACKAGE).with_suffix("").parts
        own = own[:-1] if own[-1] == "__init__" else own
        graph[own] = set(map(module_of, imports_of(file))) - {own}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(("tensor", "base")) < order.index(("tensor", "sharded_tensor"))


def test_imports_are_at_the_head_of_a_file():
    for file in PACKAGE.rglob("*.py"):
        body = ast.parse(file.read_text()).body[1:]
        is_import = [isinstance(node, ast.Import | ast.ImportFrom) for node in body]
        assert is_import == sorted(is_import, reverse=True), file


def test_rules_are_in_their_folder_and_no_two_claim_an_operator():
    for file in (PACKAGE / "tensor").rglob("*.py"):
        is_rule_file = file.parent.name == "rules" and file.stem != "__init__"
        assert ("\n@rule(" in file.read_text()) == is_rule_file, file
    kinds = {dispatch.rule_for(op).kind for op in operator_table.aten_operators()}
    assert kinds == {"composite", "fallback", "local", "reduce", "rows", "view"}


@on_ranks(2)
def test_a_wrapped_model_that_the_first_release_pickled_still_trains():
    stored = torch.load(FIXTURES / "wrapped_model_0.1.pt", weights_only=False)
    model, dense = stored["model"], mlp()
    assert stored["type"] is shardtensor.ShardedTensor
    assert_close(model.double()(batch(0)), dense.double()(batch(0).double()))
    shardtensor.wrap(model.float())
    backward_twins(model, dense.float(), output_sum)
    assert_same_gradients(model, dense)


def test_an_optimizer_that_was_pickled_under_its_former_name_is_found():
    name = b"cshardtensor.training.owned.optimizer\nWholeTensorOptimizer\n."
    assert pickle.loads(name) is shardtensor.WholeTensorOptimizer
