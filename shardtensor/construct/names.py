"""The names of a model's tensors, as `torch.distributed.checkpoint` gives them."""

from collections.abc import Iterator

from torch import Tensor, nn

# The attributes in which compiling, activation checkpointing and FSDP1 keep the module they wrap.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def plain_name(model: nn.Module, name: str) -> str:
    """A name from `named_parameters()` or `state_dict()`, without the parts that wrappers add."""
    steps, module = [], model
    for step in name.split("."):
        is_replicated = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
        if step not in _WRAPPED and not (is_replicated and step == "module"):
            steps.append(step)
        # Some names lack a checkpoint wrapper's part, but the wrapper forwards attributes.
        module = getattr(module, step, None)  # type: ignore[assignment]
    return ".".join(steps)


def without_wrappers(name: str) -> str:
    """Like `plain_name` without a model. DDP's `module.` stays, since it may be a real name."""
    return ".".join(step for step in name.split(".") if step not in _WRAPPED)


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Every parameter and buffer, under each of its names."""
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            yield plain_name(model, name), tensor
