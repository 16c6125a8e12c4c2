"""Train a small Llama under data, tensor and pipeline parallelism, with torch's own tools.

    torchrun --standalone --nproc-per-node 4 parallel_llama.py --tp 2 --pp 2

The ranks that are left over are data-parallel. In every layout, the loss follows one process's.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import parallel

import shardtensor

VOCABULARY, WIDTH, HEAD, LAYERS, BATCH, TOKENS = 64, 32, 8, 4, 8, 16


def rotate(x):
    angles = torch.arange(x.shape[-2])[:, None] / 1e4 ** torch.linspace(0, 1, HEAD // 2)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 2 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        normed = self.attention_norm(x)
        q, k, v = (
            f(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        heard = nn.functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.o(heard.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(number): Block() for number in range(LAYERS)})
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False))
        for weight in self.parameters():
            if weight.dim() == 2:
                nn.init.trunc_normal_(weight, std=0.05)

    def forward(self, x):
        x = self.embedding(x) if self.embedding else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


def parallelize(model, mesh):
    """Nothing here is shardtensor's."""
    stage, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    for number in range(LAYERS):
        if number * stages // LAYERS != stage:
            del model.layers[str(number)]
    model.embedding = model.embedding if stage == 0 else None
    model.head = model.head if stage == stages - 1 else None
    for layer in model.layers.values():
        plan = {name: parallel.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
        plan |= {name: parallel.RowwiseParallel() for name in ("o", "down")}
        parallel.parallelize_module(layer, mesh["tp"], plan)
        fully_shard(layer, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(model, backward, clip, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3, foreach=False), []
    data = torch.Generator().manual_seed(1)
    for _ in range(steps):
        counting = torch.randint(VOCABULARY, (BATCH, 1), generator=data) + torch.arange(TOKENS + 1)
        losses.append(backward(counting[:, :-1] % VOCABULARY, counting[:, 1:] % VOCABULARY))
        clip(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--tp", 1), ("--pp", 1), ("--steps", 10)):
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    with shardtensor.init(lazy=True):
        source = Llama()
    shape = options.pp, dist.get_world_size() // (options.pp * options.tp), options.tp
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("pp", "dp", "tp"))
    with torch.device("meta"):
        model = Llama()
    shardtensor.materialize(source, into=parallelize(model, mesh))

    place, group = mesh["pp"].get_local_rank(), mesh.get_group("pp")
    stage = PipelineStage(model, place, options.pp, torch.device("cpu"), group=group)
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=loss_of)

    def backward(*batch):
        inputs, labels = (part.chunk(shape[1])[mesh["dp"].get_local_rank()] for part in batch)
        losses = []
        schedule.step(*[inputs] * stage.is_first, target=labels, losses=losses)
        total = sum(losses, torch.zeros(())).detach() / (2 * shape[1] * options.tp)
        dist.all_reduce(total)
        return total

    def backward_alone(inputs, labels):
        loss = loss_of(alone(inputs), labels)
        loss.backward()
        return loss.detach()

    got = train(model, backward, shardtensor.clip_grad_norm_, options.steps)
    torch.manual_seed(0)
    alone = Llama()
    want = train(alone, backward_alone, nn.utils.clip_grad_norm_, options.steps)
    if dist.get_rank() == 0:
        print(f"pp x dp x tp = {shape}: loss {got[0]:.4f} -> {got[-1]:.4f}")
        print(f"differs from one process's by at most {(got - want).abs().max():.1e}")
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    return got


if __name__ == "__main__":
    losses = main()
