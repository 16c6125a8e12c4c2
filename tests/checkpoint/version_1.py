"""The jobs whose checkpoints are in `fixtures/version_1` and `fixtures/version_2`.

Commits 3e30a6b and 4ce07f5 wrote them, with `torchrun --nproc-per-node 2 version_1.py FOLDER`.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardtensor


class Counting(nn.Linear):
    state = None

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def make(wrapper=None):
    with shardtensor.init(enabled=wrapper != "ddp"):
        model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), Counting(5, 2))
    if wrapper == "recomputed":
        model[0] = checkpoint_wrapper(model[0])
    model[2].state = {"seen": 0}
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    return model, torch.optim.AdamW(model.parameters(), lr=0.1)


def train(model, optimizer):
    losses = []
    for step in range(3):
        optimizer.zero_grad()
        losses.append(model(torch.linspace(-1, step, 12).view(4, 3)).square().mean())
        losses[-1].backward()
        optimizer.step()
    return [loss.item() for loss in losses]


def fine_tune(folder, resume=None):
    import transformers

    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 1, "vocab_size": 8, "n_positions": 8}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    with shardtensor.init():
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropouts))
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        max_steps=5,
        save_steps=2,
        logging_steps=1,
        learning_rate=0.1,
        disable_tqdm=True,
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 128
    trainer = shardtensor.hf.Trainer(model, arguments, train_dataset=data)
    trainer.train(resume)
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def main():
    dist.init_process_group("gloo")
    losses = {}
    for wrapper in ("bare", "recomputed", "ddp"):
        torch.manual_seed(0)
        model, optimizer = make(wrapper)
        train(model, optimizer)
        getattr(model, "module", model)[2].state = {"seen": 3}
        shardtensor.save(model, f"{sys.argv[1]}/{wrapper}", optimizer=optimizer, extra={"step": 3})
        losses[wrapper] = train(model, optimizer)
    losses["trainer"] = fine_tune(f"{sys.argv[1]}/trainer")
    if dist.get_rank() == 0:
        Path(sys.argv[1], "losses.json").write_text(json.dumps(losses, indent=1) + "\n")


if __name__ == "__main__":
    main()
