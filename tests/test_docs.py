"""The code in the documentation runs."""

import ast
import inspect
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import ranks
import safetensors.numpy
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from twins import batch, letter_tokenizer, mlp, publish_encoder, tiny_config

import scripts
import shardtensor
from shardtensor import errors
from shardtensor.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = sorted((DOCS / "guides").glob("*.md"))
OTHER_PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
PAGES = OTHER_PAGES + GUIDES


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def prose_of(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


# The text


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    links = (f"]({page.relative_to(ROOT)})" for page in others)
    assert [link for link in links if link not in readme.read_text()] == []


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", (DOCS / "api.md").read_text()))
    for module in (shardtensor, shardtensor.hf, shardtensor.lightning):
        assert [name for name in module.__all__ if name not in words] == []


def test_every_error_has_a_section():
    headings = re.findall(r"(?m)^## (\w+)", (DOCS / "errors.md").read_text())
    classes = {name for name, _ in inspect.getmembers(errors, inspect.isclass)}
    assert set(headings) - {"ShardError"} == classes - {"ShardError"}


def test_users_pages_do_without_the_words_of_the_internals():
    words = re.compile(r"(?i)\b(?:meetings?|deputy|deputies|digests?)\b")
    found = {page.name: words.findall(page.read_text()) for page in PAGES}
    assert {name: used for name, used in found.items() if used and name != "internals.md"} == {}


def test_the_picture_can_be_drawn_from_the_benchmarks_tables(tmp_path):
    picture = ROOT / "benchmarks" / "picture.py"
    scripts.finish([scripts.Process(picture, "--output", tmp_path / "picture.png")])
    assert (tmp_path / "picture.png").exists()


# The README and the reference pages


def run_page(page, folder):
    os.chdir(folder)
    for name in re.findall(r'"(sentence-transformers/.*?)"', page.read_text()):
        publish_encoder(name)  # a folder of that name comes before the hub
    names = {"__name__": "page"}
    for block in blocks_of(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.filterwarnings(
    # Lightning and PEFT comment on the pages' tiny jobs.
    "ignore::UserWarning:.*lightning.pytorch",
    "ignore:Setting `save_embedding_layers`",
)
@pytest.mark.parametrize(
    "page", [page for page in OTHER_PAGES if blocks_of(page)], ids=lambda page: page.name
)
def test_a_pages_code_runs_on_two_ranks(page, tmp_path):
    for status, report in ranks.run_doomed(2, run_page, page, tmp_path):
        assert status == "ok", report


# The guides. Each test unpacks all the blocks of its guide, so a new block cannot go untested.


def guide(name):
    return blocks_of(DOCS / "guides" / f"{name}.md")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory of a guide's scripts."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_script(size, code, *arguments, launcher=()):
    """Run code as torchrun would, and return all that the ranks have printed."""
    Path("script.py").write_text(f"import sys; sys.path.insert(0, '')\n{code}")
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "LOCAL_WORLD_SIZE": str(size)}
    processes = scripts.start(size, *launcher, "script.py", *arguments, variables=no_gpu)
    return "".join(scripts.finish(processes, seconds=200))


def losses_in(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


def test_every_guide_has_a_test():
    names = (f"test_{page.stem.replace('-', '_')}" for page in GUIDES)
    assert [name for name in names if name not in globals()] == []


def test_shard_a_ddp_script(folder):
    train, send_weights = guide("shard-a-ddp-script")
    want, want_file = losses_in(run_script(2, train)), torch.load("final.pt")
    is_sharded = "import shardtensor; assert type(ema[0][0].weight) is shardtensor.ShardedTensor"
    got = losses_in(run_script(2, train + is_sharded, launcher=["-m", "shardtensor", "run"]))
    assert len(want) == 5 and got == want
    torch.testing.assert_close(torch.load("final.pt"), want_file)
    run_script(2, send_weights)


def test_build_a_large_model(folder):
    model, train, options = guide("build-a-large-model")
    Path("model.py").write_text(model)
    uses_options = "model(tokens).float().mean().backward()"
    losses = losses_in(run_script(2, train + options + uses_options))
    assert losses[4] < losses[0]
    command = "-m shardtensor plan model.py:LanguageModel --ranks 8 --batch 4 --tokens 2048"
    scripts.finish([scripts.Process(*command.split())])


USES_SEQ2SEQ_TRAINER = """
from twins import tiny_config

data = [{"input_ids": row, "labels": row} for row in torch.arange(2, 22).view(4, 5)]
arguments = transformers.Seq2SeqTrainingArguments(
    "t5", max_steps=1, predict_with_generate=True, use_cpu=True, report_to=[]
)
tokens = []
for trainer_class in (transformers.Seq2SeqTrainer, Seq2SeqTrainer):
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(tiny_config("t5", decoder_start_token_id=0))
    trainer = trainer_class(model, arguments, train_dataset=data)
    trainer.train()
    tokens.append(trainer.predict(data, max_length=4).predictions.tolist())
assert tokens[0] == tokens[1]
"""


def test_fine_tune_with_hugging_face(folder):
    fine_tune, add_tokens, qlora, subclasses = guide("fine-tune-with-hugging-face")
    name = re.search(r'name = "(.*)"', fine_tune)[1]  # a folder of that name comes before the hub
    letter_tokenizer().save_pretrained(name)
    config = tiny_config("llama", vocab_size=95, hidden_size=64, intermediate_size=64)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)

    run_script(2, fine_tune)
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    shutil.rmtree("run/checkpoint-4")
    run_script(2, fine_tune + add_tokens + subclasses + USES_SEQ2SEQ_TRAINER)
    resumed = transformers.AutoModelForCausalLM.from_pretrained("tuned").state_dict()
    torch.testing.assert_close(resumed, tuned, rtol=0, atol=0)

    shutil.rmtree("run")
    run_script(2, fine_tune.replace("\ntexts = ", f"\n{qlora}\ntexts = "))
    assert Path("tuned/adapter_model.safetensors").exists()


def test_tensor_and_pipeline_parallelism(folder):
    build, parallelise, fill, train = guide("tensor-and-pipeline-parallelism")
    script = build + parallelise + fill + train
    got = losses_in(run_script(4, script))
    alone = losses_in(run_script(1, script.replace("pp, tp = 2, 2", "pp, tp = 1, 1")))
    assert len(alone) == 3 and got == pytest.approx(alone, abs=1e-4)


def test_save_resume_export(folder):
    train, in_background, *_ = guide("save-resume-export")
    want = losses_in(run_script(2, train, 4))
    shutil.rmtree("checkpoint")
    assert losses_in(run_script(2, train + in_background, 2) + run_script(2, train, 4)) == want
    assert list(losses_in(run_script(3, train, 6))) == [4, 5]
    assert main(["inspect", "checkpoint"]) == 0
    assert main(["export", "checkpoint", "weights", "--dtype", "bfloat16"]) == 0
    assert Path("weights/model.safetensors").exists()


def take_step(model, optimizer):
    """With one batch on all ranks, so that their number does not matter."""
    model(batch(0)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def save_with_other_libraries(folder):
    """Write a checkpoint in each of the guide's formats, and return the weights a step later."""
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model = mlp()
    ddp, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    take_step(ddp, optimizer)
    accelerator.save_state(folder / "ddp" / "state")

    torch.manual_seed(0)
    model = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    take_step(model, optimizer)
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save({"app": state, "step": 1}, checkpoint_id=folder / "dcp" / "fsdp2")
    # Accelerate uses FSDP only on accelerators, so call what its `save_state` calls there.
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        target = folder / kind / "state"
        accelerate.utils.save_fsdp_model(plugin, accelerator, model, target)
        accelerate.utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, target)
    take_step(model, optimizer)
    return {name: p.detach().full_tensor().numpy() for name, p in model.named_parameters()}


def resume_with(recipe, folder, want):
    torch.manual_seed(1)
    with shardtensor.init():
        model = mlp()
    optimizer = torch.optim.AdamW(shardtensor.wrap(model).parameters())
    os.chdir(folder)
    exec(recipe, {**globals(), "model": model, "optimizer": optimizer})
    for name, parameter in model.named_parameters():
        assert isinstance(optimizer.state[parameter]["exp_avg"], shardtensor.ShardedTensor), name
    take_step(model, optimizer)
    got = {name: p.detach().full_tensor().numpy() for name, p in model.named_parameters()}
    torch.testing.assert_close(got, want)


def resume_with_each(recipes, folder, want):
    kinds = "dcp", "SHARDED_STATE_DICT", "FULL_STATE_DICT", "ddp"
    for recipe, kind in zip(recipes, kinds, strict=True):
        resume_with(recipe, folder / kind, want)


def test_the_guide_resumes_from_fsdp2_and_accelerate_on_other_ranks(tmp_path):
    _, _, *recipes = guide("save-resume-export")
    want, _ = ranks.run_afresh(2, save_with_other_libraries, tmp_path)
    ranks.run_afresh(3, resume_with_each, recipes, tmp_path, want)


# The examples


def train_gpt2(*arguments):
    sys.argv[1:] = arguments
    losses = runpy.run_path(DOCS / "examples" / "train_gpt2.py")["sharded"]
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("size", "arguments"), [pytest.param(2, ["--unwrapped"], marks=pytest.mark.thorough), (3, [])]
)
def test_gpt2_follows_the_one_process_loss(size, arguments):
    ranks.run(size, train_gpt2, *arguments)


def fine_tune_under_ddp(name, steps, device):
    """The losses of the job in `fine_tune.py`, and its weights after the first `steps`."""
    page = (DOCS / "examples" / "fine_tune.py").read_text()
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
    job = DOCS / "examples" / "fine_tune.py", tmp_path, "--model", name, "--steps", 4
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
