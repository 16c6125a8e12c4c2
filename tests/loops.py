"""The losses and training loops that tests share. A loss takes a model and a rank."""

import torch
import torch.distributed as dist
from twins import backward_twins, batch


def mean_square(model, rank, step=0, width=5):
    return model(batch(rank, step, width)).float().square().mean()


def mean_sine(model, rank, step=0):
    return model(batch(rank, step)).sin().mean()


def output_sum(model, rank, step=0):
    return model(batch(rank, step)).sum()


def step_and_clear(*optimizers):
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def sgd_step(*models, lr, clears=True):
    """Step each model with an optimizer that is made for this step."""
    for model in models:
        torch.optim.SGD(model.parameters(), lr).step()
        if clears:
            model.zero_grad()


def train_steps(model, optimizer, steps, loss=mean_sine):
    """Train on this rank's batches, whose numbers are `steps`."""
    for step in steps:
        loss(model, dist.get_rank(), step).backward()
        step_and_clear(optimizer)


def train_twins(model, dense, optimizers, count, loss=mean_square):
    """Each rank trains on its own batch, and the dense twin on those of all ranks."""
    for _ in range(count):
        backward_twins(model, dense, loss)
        step_and_clear(*optimizers)


def give_gradients(model, step, skip=()):
    """Random gradients that are the same on all ranks, and `None` at the positions in `skip`."""
    generator = torch.Generator().manual_seed(step)
    for position, parameter in enumerate(model.parameters()):
        values = torch.randn(parameter.shape, generator=generator, device="cpu")
        parameter.grad = None if position in skip else torch.empty_like(parameter).copy_(values)
