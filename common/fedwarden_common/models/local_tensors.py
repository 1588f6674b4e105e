"""Selects the tensors that each client keeps for itself."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from fedwarden_common.data.contract import format_names
from fedwarden_common.errors import ConfigurationError
from fedwarden_common.layout import Layout, TensorRole, TensorSpec
from fedwarden_common.models.state import open_state


def mark_local_tensors(model: nn.Module, layout: Layout, patterns: Sequence[str]) -> Layout:
    """Returns `layout` of `model` with the role LOCAL for the tensors that `patterns` select.

    A glob pattern matches a tensor's name, or the name or class of a module that contains it.
    Raises `ConfigurationError` if one selects nothing, or if no shared parameter remains.
    """
    if not patterns:
        return layout
    with open_state(model) as state:
        classes = {name: type(module).__name__ for name, module in state.module.named_modules()}

    def iter_labels(spec: TensorSpec) -> Iterator[str]:
        for name in (spec.name, *spec.aliases):
            while name:
                yield from (name, classes.get(name, name))
                name = name.rpartition(".")[0]

    labels = {spec.name: set(iter_labels(spec)) for spec in layout.exchanged_tensors}
    selected: set[str] = set()
    for pattern in patterns:
        names = [n for n in labels if any(fnmatchcase(label, pattern) for label in labels[n])]
        if not names:
            raise ConfigurationError(
                f"run.local_tensors has {pattern!r}, which matches no tensor, module or module "
                f"class. The tensors that are not frozen are {format_names(list(labels))}."
            )
        selected.update(names)
    if all(spec.name in selected for spec in layout.parameters):
        raise ConfigurationError(
            "run.local_tensors selects every trainable parameter, so nothing would be federated. "
            "Remove a pattern."
        )
    return Layout(
        tensors=tuple(
            spec.model_copy(update={"role": TensorRole.LOCAL}) if spec.name in selected else spec
            for spec in layout.tensors
        )
    )
