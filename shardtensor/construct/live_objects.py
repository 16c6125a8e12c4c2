"""The modules, optimizers and tensors of this process. Only the garbage collector has a list."""

import gc
from typing import TypeVar

from torch import nn

T = TypeVar("T")


def of_class(kind: type[T]) -> list[T]:
    """`isinstance` would run the code of lazy proxies."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def modules() -> list[nn.Module]:
    """Apart from those whose constructors have not begun."""
    return [module for module in of_class(nn.Module) if "_modules" in vars(module)]


def outermost_modules() -> list[nn.Module]:
    found = modules()
    inner = {id(child) for module in found for child in module._modules.values()}
    return [module for module in found if id(module) not in inner]
