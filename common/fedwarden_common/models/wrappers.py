"""Modules that wrap another module and add a prefix to its tensor names."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch import nn

# The attribute that holds the wrapped module, by package and class name. Matching by name avoids
# importing Opacus, which is optional, and torch's compiler, which takes over 100 MB.
_WRAPPED_ATTRIBUTES = {
    ("torch", "DataParallel"): "module",
    ("torch", "DistributedDataParallel"): "module",
    ("torch", "OptimizedModule"): "_orig_mod",
    ("opacus", "AbstractGradSampleModule"): "_module",
    ("opacus", "DifferentiallyPrivateDistributedDataParallel"): "module",
}


@cache
def _find_wrapped_attribute(module_type: type) -> str | None:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in module_type.__mro__)
    return next(filter(None, map(_WRAPPED_ATTRIBUTES.get, keys)), None)


def _get_wrapped_attribute(module: object) -> str | None:
    module_type: type = type(module)
    return _find_wrapped_attribute(module_type)


def list_wrapper_chain(module: nn.Module) -> list[nn.Module]:
    """Returns `module`, the module that it wraps, and so on. The last item is not a wrapper."""
    chain = [module]
    while attribute := _get_wrapped_attribute(chain[-1]):
        chain.append(getattr(chain[-1], attribute))
    return chain


@contextmanager
def remove_wrappers(model: nn.Module) -> Iterator[nn.Module]:
    """Yields `model` without wrappers at any depth, and reinserts them on exit.

    Editing the module tree, rather than the names, gives `state_dict` hooks the same names as in
    the plain model.
    """
    root = list_wrapper_chain(model)[-1]
    wrappers = [
        (parent, name, child)
        for parent in root.modules()
        if not _get_wrapped_attribute(parent)
        for name, child in parent._modules.items()
        if child is not None and _get_wrapped_attribute(child)
    ]
    try:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = list_wrapper_chain(wrapper)[-1]
        yield root
    finally:
        for parent, name, wrapper in wrappers:
            parent._modules[name] = wrapper
