"""The code in the documentation runs."""

import ast
import inspect
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import ranks
import safetensors.numpy
import torch
import torch.distributed as dist
import transformers
from twins import letter_tokenizer, publish_encoder, tiny_config

import scripts
import shardtensor
from shardtensor import errors
from shardtensor.cli import main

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


def train_gpt2(*arguments):
    sys.argv[1:] = arguments
    losses = runpy.run_path(ROOT / "docs" / "examples" / "train_gpt2.py")["sharded"]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("size", "arguments"), [pytest.param(2, ["--unwrapped"], marks=pytest.mark.thorough), (3, [])]
)
def test_gpt2_follows_the_one_process_loss(size, arguments):
    ranks.run(size, train_gpt2, *arguments)


def fine_tune_under_ddp(name, steps, device):
    """The losses of the job in `fine_tune.py`, and its weights after the first `steps`."""
    page = (ROOT / "docs" / "examples" / "fine_tune.py").read_text()
    facts = ast.literal_eval(re.search(r"(?s)FACTS = (.*?\n])", page)[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer.add_tokens(["<term>", "<meaning>"])
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer))
    ddp = torch.nn.parallel.DistributedDataParallel(model.train())
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=2e-4), []
    for step in range(steps + 2):
        if step == steps:
            weights = {n: p.detach().cpu().numpy().copy() for n, p in model.named_parameters()}
        term, meaning = facts[(step + dist.get_rank()) % len(facts)]
        text = f"<term>{term}<meaning>{meaning}{tokenizer.eos_token}"
        tokens = tokenizer(text, return_tensors="pt").input_ids.to(device)
        losses.append(ddp(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses], weights


@pytest.mark.parametrize(("device", "later_size"), [("cpu", 3), (ranks.accelerator, 2)])
def test_the_whole_job_has_ddps_losses(device, later_size, tmp_path, request):
    if not (name := request.config.getoption("--model")):
        letter_tokenizer().save_pretrained(name := tmp_path / "tiny")
        config = tiny_config("llama", vocab_size=95)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)
    job = ROOT / "docs" / "examples" / "fine_tune.py", tmp_path, "--model", name, "--steps", 4
    (want, weights), _ = ranks.run(2, fine_tune_under_ddp, name, 2, device, on=device)

    def run(size, *arguments):
        processes = scripts.start(size, *job, "--device", device, *arguments, device=device)
        return scripts.finish(processes, seconds=280)[0]

    said = run(2, "--stop-after", 2) + (resumed := run(later_size))
    assert re.findall(r"step \d on \d", resumed) == [f"step {n} on {later_size}" for n in (2, 3)]
    assert resumed.count("logits differ from plain transformers by 0\n") == 2
    # Another number of ranks has other batches, which show from their first update on.
    losses = list(map(float, re.findall(r"loss (\S+)", said)))[: 3 + (later_size == 2)]
    assert losses == pytest.approx(want[: len(losses)], rel=1e-5, abs=1e-5)
    assert main(["export", str(tmp_path / "checkpoint"), str(tmp_path / "exported")]) == 0
    exported = safetensors.numpy.load_file(tmp_path / "exported" / "model.safetensors")
    torch.testing.assert_close(exported, weights, rtol=0, atol=2e-5)
