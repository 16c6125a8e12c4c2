"""A whole job: load, add tokens, fine-tune, stop, resume on other ranks, generate and save.

torchrun --standalone --nproc-per-node 2 docs/examples/fine_tune.py out --stop-after 4
torchrun --standalone --nproc-per-node 3 docs/examples/fine_tune.py out
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardtensor

FACTS = [
    ("A shard", "is one rank's part of a tensor."),
    ("A gather", "brings the parts together."),
    ("A mesh", "is a group of ranks."),
]

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=12)
parser.add_argument("--stop-after", type=int)
parser.add_argument("--device", default=torch.accelerator.current_accelerator(True) or "cpu")
options = parser.parse_args()


def compare_with_plain(model, name_or_path, tokens):
    """Only a demonstration: this loads the whole model on rank 0."""
    with torch.no_grad():
        logits = model(tokens).logits
        if dist.get_rank() == 0:
            plain = AutoModelForCausalLM.from_pretrained(name_or_path, dtype=torch.float32)
            expected = plain.to(tokens.device)(tokens).logits
            torch.testing.assert_close(logits, expected)
            print(f"logits differ from plain transformers by {(logits - expected).abs().max():g}")
    dist.barrier()


def encode(text):
    return tokenizer(text, return_tensors="pt").input_ids.to(model.device)


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
model = shardtensor.hf.from_pretrained(
    AutoModelForCausalLM, options.model, dtype=torch.float32, device=options.device
)
rank = dist.get_rank()
compare_with_plain(model, options.model, encode("Hello, world"))

tokenizer.add_tokens(["<term>", "<meaning>"])
with shardtensor.init(), shardtensor.on_gather("allow"):  # new rows are drawn around the old mean
    model.resize_token_embeddings(len(tokenizer))

shardtensor.wrap(model).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
checkpoint, first = options.out / "checkpoint", 0
if checkpoint.exists():
    first = shardtensor.load(model, checkpoint, optimizer=optimizer)["step"]

for step in range(first, options.steps):
    term, meaning = FACTS[(step + rank) % len(FACTS)]
    tokens = encode(f"<term>{term}<meaning>{meaning}{tokenizer.eos_token}")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step} on {dist.get_world_size()} ranks: loss {loss.item():.5f}")
    if step + 1 == options.stop_after:
        shardtensor.save(model, checkpoint, optimizer=optimizer, extra={"step": step + 1})
        raise SystemExit

prompt = encode(f"<term>{FACTS[rank % len(FACTS)][0]}<meaning>")
answer = model.eval().generate(prompt, max_new_tokens=16, do_sample=False)
print(f"rank {rank}: {tokenizer.decode(answer[0])}")

shardtensor.hf.save_pretrained(model, options.out / "model")
if rank == 0:
    tokenizer.save_pretrained(options.out / "model")
compare_with_plain(model, options.out / "model", prompt)
