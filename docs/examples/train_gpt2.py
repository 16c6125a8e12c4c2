"""Train a small GPT-2 sharded, beside one plain process that sees every rank's batch.

torchrun --standalone --nproc-per-node 3 docs/examples/train_gpt2.py [--unwrapped]
"""

import sys

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel

import shardtensor

STEPS = 50


def build():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    tokens = {"vocab_size": 101, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=2, n_head=4, **tokens, **no_dropout))


def batch(step, rank):
    """Sequences that count upwards from a random start."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return (torch.randint(101, (4, 1), generator=generator) + torch.arange(16)) % 101


def train(model, ranks):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step in range(STEPS):
        tokens = torch.cat([batch(step, rank) for rank in ranks])
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


with shardtensor.init():
    model = build()
if "--unwrapped" not in sys.argv:
    shardtensor.wrap(model)
sharded = train(model, [dist.get_rank()]) / dist.get_world_size()
dist.all_reduce(sharded)

if dist.get_rank() == 0:
    plain = train(build(), range(dist.get_world_size()))
    for step in (*range(0, STEPS, 10), STEPS - 1):
        print(f"step {step:2}  sharded {sharded[step]:.6f}  one process {plain[step]:.6f}")
    print(f"largest difference: {(sharded - plain).abs().max():.1e}")
    torch.testing.assert_close(sharded, plain, atol=1e-4, rtol=0)
