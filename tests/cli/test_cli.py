import copy
import json
import os
import subprocess
import sys

import pytest
import ranks
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from causal_models import tiny_causal
from twins import assert_same_state, build_twins, tiny_config

import scripts
import shardtensor
from shardtensor.cli import main, models

_MODELS = """
import numpy, random, torch, shardtensor

def gathers():
    print("[red]noise")
    layer = torch.nn.Linear(5, 5)
    layer.weight.data.tril_()
    return torch.nn.ModuleDict({"[bold]x": layer})

def differs():
    layer = torch.nn.Linear(5, 5)
    if isinstance(layer.bias, shardtensor.ShardedTensor):
        layer.bias.data[0] += 0.5
    return layer

def draws_elsewhere():
    layer = torch.nn.Linear(5, 5)
    layer.weight.data.copy_(torch.from_numpy(numpy.random.randn(5, 5)) * random.random())
    return layer

def fails():
    raise ValueError("no such size")

def nothing():
    pass
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "toys.py").write_text(_MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def command(*arguments):
    line = [sys.executable, "-m", "shardtensor", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=200)


# The command with its ranks forked, so that they need not each import torch and transformers.
_FORKING = """
import multiprocessing, sys
from shardtensor.cli import main
fork = multiprocessing.get_context("fork")
multiprocessing.get_context = lambda _: fork
sys.exit(main(sys.argv[1:]))
"""


def forked_command(folder, *arguments, code=0, device="cpu"):
    (folder / "command.py").write_text(_FORKING)
    return scripts.finish([scripts.Process("command.py", *arguments, device=device)], code)[0]


def test_check_reports_a_match_and_each_gather(folder):
    done = command("check", "toys.py:gathers", "--ranks", "3")
    assert done.returncode == 0, done.stderr
    for part in (
        "2 identical, 0 different",
        "rank 2",
        "toys.py:7: layer.weight.data.tril_()",
        "MATCH",
    ):
        assert part in done.stdout
    assert "noise" not in done.stdout


def test_check_seeds_every_generator_and_takes_any_temporary_folder(folder, monkeypatch):
    (folder / "a space").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder / "a space"))
    assert '"match": true' in forked_command(folder, "check", "toys:draws_elsewhere", "--json")


def test_check_fills_a_model_under_its_tensor_parallel_plan(folder):
    tiny_config("llama", vocab_size=102).save_pretrained(folder)
    said = forked_command(folder, "check", ".", "--ranks", "4", "--tp", "2", "--json")
    report = json.loads(said[said.index("{\n") :])
    assert (report["match"], report["tp"], report["gathers"]) == (True, 2, []), said
    assert report["per_rank"][0]["parameter_bytes"] < 0.4 * report["one_process"]["parameter_bytes"]
    said = forked_command(folder, "check", "toys.py:gathers", "--tp", "2", code=2)
    assert "no tensor-parallel plan" in said


def test_check_builds_on_any_accelerator(folder):
    said = forked_command(folder, "check", "toys.py:gathers", "--device", "sim", device="sim")
    assert "2 identical, 0 different" in said and "gloo" not in said
    assert "not a device" in forked_command(folder, "check", "toys:gathers", "--device=x", code=2)


def test_check_under_torchrun_reports_a_mismatch_as_json(folder):
    launcher = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launcher += ["--redirects=1", f"--log-dir={folder}", "-m", "shardtensor"]
    scripts.finish([scripts.torchrun(*launcher, "check", "toys:differs", "--json")], code=1)
    report = json.loads("".join(file.read_text() for file in folder.rglob("stdout.log")))
    assert not report["match"]
    ((different),) = report["parameters"]["different"]
    assert (different["name"], different["count"]) == ("bias", 1)
    assert different["max_difference"] == pytest.approx(0.5)


def test_a_model_that_cannot_be_built_gets_one_sentence(folder):
    said = forked_command(folder, "check", "toys.py:fails", code=2)
    sentence = "shardtensor: could not build toys.py:fails (ValueError: no such size)."
    assert said.splitlines()[-1] == sentence
    assert "Traceback" not in said


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("absent.py:build", "no file"),
        ("absent:build", "could not import"),
        ("toys.py:absent", "no function"),
        ("toys.py", "name the function"),
        ("toys.py:nothing", "returned NoneType"),
        ("absent.json", "no file or folder"),
        (".", "no config.json"),
        ("broken.json", "not a JSON file"),
        ("unknown.json", "does not know"),
        ("remote.json", "--trust-remote-code"),
    ],
)
def test_bad_models(name, reason, folder):
    (folder / "broken.json").write_text("{")
    (folder / "unknown.json").write_text('{"model_type": "abacus"}')
    (folder / "remote.json").write_text('{"model_type": "abacus", "auto_map": {}}')
    with pytest.raises(models.ModelError, match=reason):
        models.find_builder(name, trust_remote_code=False)()


@pytest.mark.parametrize(
    ("kind", "key"), [("llama", "hidden_act"), ("gpt2", "activation_function")]
)
def test_an_unknown_activation_is_named_with_its_file(kind, key, folder, capsys):
    tiny_config(kind, **{key: "sillu"}).save_pretrained("typo")
    assert main(["plan", "typo", "--ranks", "2"]) == 2
    said = capsys.readouterr().err
    assert f"'sillu' that typo/config.json gives as {key}" in said and "'silu'" in said


def test_an_empty_activation_is_named_too(folder, capsys):
    tiny_config("gpt2", activation_function="").save_pretrained("empty")
    assert main(["plan", "empty", "--ranks", "2"]) == 2
    assert "'' that empty/config.json gives as activation_function" in capsys.readouterr().err


def test_plan_counts_a_70b_model_without_building_it(folder, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
    tiny_config("llama", vocab_size=32000, **sizes, **heads).save_pretrained(folder)
    assert main(["plan", ".", "--ranks", "64", "--dtype", "bfloat16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["elements"] == 68_976_648_192
    memory = report["bytes_per_rank"]
    assert (
        memory["parameters"]
        == memory["gradients"]
        == memory["adam_state"] // 2
        == 68_976_648_192 * 2 // 64
    )
    assert (report["largest_unit"], report["gathers"]) == ("model.layers.0", [])
    at_peak = report["step"]["bytes_at_peak"]
    assert at_peak["parameters"] == memory["parameters"]
    assert at_peak["optimizer"] == pytest.approx(memory["adam_state"], rel=1e-4)


def test_plan_lists_the_initialisers_that_gather(folder, capsys):
    assert main(["plan", "toys.py:gathers", "--ranks", "512"]) == 0
    assert "aten.tril_.default needs Linear.weight (100 B)" in capsys.readouterr().out


def save_for_export(folder):
    model = build_twins(lambda: tiny_causal("gpt2"))[0]
    model.register_buffer("ids", torch.arange(3))
    shardtensor.save(model, folder / "saved", optimizer=torch.optim.SGD(model.parameters()))
    experts = torch.nn.ParameterDict({"own": torch.full((2,), float(dist.get_rank()))})
    shardtensor.save(experts, folder / "experts")


def test_export_writes_what_plain_transformers_loads(folder, capsys):
    ranks.run(3, save_for_export, folder)
    tiny_config("gpt2").save_pretrained("out")
    torch.manual_seed(0)
    dense = tiny_causal("gpt2")
    assert main(["export", "saved", "out", "--dtype", "bfloat16", "--max-shard-size", "8kB"]) == 0
    assert len(list(folder.glob("out/model-*-of-*.safetensors"))) > 2
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", dtype=torch.bfloat16)
    assert_same_state(loaded, copy.deepcopy(dense).bfloat16())
    assert main(["export", "saved", "out"]) == 0
    exported = safetensors.torch.load_file("out/model.safetensors")
    wanted = {**dense.state_dict(), "ids": torch.arange(3)}
    del wanted["lm_head.weight"]  # which is tied
    torch.testing.assert_close(exported, wanted, rtol=0, atol=0)
    assert main(["export", "saved", ""]) == 2
    assert "empty" in capsys.readouterr().err and not os.path.exists("model.safetensors")
    for name in (".staging", ".earlier"):
        (folder / "own" / name / "notes").mkdir(parents=True)
    assert main(["export", "saved", "own"]) == 0
    assert len(list(folder.glob("own/.*/notes"))) == 2

    data = next(folder.glob("saved/__2_*"))
    data.write_bytes(data.read_bytes().replace(b"archive", b"archivE"))
    for source, reason in {
        "saved": f"{data.name} is damaged",
        "experts": "different values of own",
        "out": "no .metadata",
    }.items():
        assert main(["export", source, "out"]) == 2
        assert reason in capsys.readouterr().err
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
