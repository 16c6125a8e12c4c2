"""The code in the documentation runs."""

import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
from twins import letter_tokenizer, publish_encoder, tiny_config

import shardtensor
from shardtensor import errors

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page, folder):
    os.chdir(folder)
    for name in re.findall(r'"(sentence-transformers/.*?)"', page.read_text()):
        publish_encoder(name)  # a folder of that name comes before the hub
    names = {"__name__": "page"}
    for block in blocks_of(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_a_pages_code_runs_on_two_ranks(page, tmp_path):
    for status, report in ranks.run_doomed(2, run_page, page, tmp_path):
        assert status == "ok", report


def test_links_lead_somewhere_and_every_public_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)[^)]*\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in shardtensor.__all__ if name not in text] == []
    headings = re.findall(r"^## (\w+)", (ROOT / "docs" / "errors.md").read_text(), re.MULTILINE)
    assert set(headings) == {name for name, _ in inspect.getmembers(errors, inspect.isclass)} - {
        "ShardError"
    }


def torchrun(size, script, *arguments):
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={size}",
    ]
    line = [sys.executable, "-m", *launcher, ROOT / "docs" / "examples" / script, *arguments]
    done = subprocess.run(line, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train_gpt2(*arguments):
    sys.argv[1:] = arguments
    losses = runpy.run_path(ROOT / "docs" / "examples" / "train_gpt2.py")["sharded"]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(("size", "arguments"), [(2, ["--unwrapped"]), (3, [])])
def test_gpt2_follows_the_one_process_loss(size, arguments):
    ranks.run(size, train_gpt2, *arguments)


def test_the_whole_job_runs_on_a_tiny_model(tmp_path):
    import transformers

    letter_tokenizer().save_pretrained(tmp_path)
    transformers.AutoModelForCausalLM.from_config(
        tiny_config("llama", vocab_size=95)
    ).save_pretrained(tmp_path)
    job = ("fine_tune.py", tmp_path / "out", "--model", tmp_path, "--steps", "3")
    assert "step 1 on 2 ranks" in torchrun(2, *job, "--stop-after", "2")
    resumed = torchrun(3, *job)
    assert re.findall(r"step \d", resumed) == ["step 2"]
    assert resumed.count("logits differ from plain transformers by 0\n") == 2
