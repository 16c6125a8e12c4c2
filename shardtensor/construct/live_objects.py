"""Finding the modules, optimizers and tensors of this process, through the garbage collector."""

import gc
from typing import TypeVar

from torch import nn

T = TypeVar("T")


def of_class(kind: type[T]) -> list[T]:
    """All live instances of `kind`. It avoids `isinstance`, which would wake lazy proxies."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def modules() -> list[nn.Module]:
    """All live modules, except those on which `Module.__init__` has not run."""
    return [module for module in of_class(nn.Module) if "_modules" in vars(module)]


def outermost_modules() -> list[nn.Module]:
    found = modules()
    inner = {id(child) for module in found for child in module._modules.values()}
    return [module for module in found if id(module) not in inner]
