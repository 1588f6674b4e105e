"""Names the columns in which `predict` reports classes and their probabilities."""

from torch import Tensor

from fedwarden_common.data.contract import DataContract


def list_class_names(contract: DataContract, output_count: int) -> list[str]:
    """Returns a name for each of `output_count` outputs: its class, or else its index."""
    classes = contract.classes or ()
    return [*classes[:output_count], *map(str, range(len(classes), output_count))]


def get_probability_prefix(contract: DataContract) -> str:
    """Returns the name of a softmax or sigmoid output, which balancing makes a mere score."""
    return "balanced_score" if contract.balance_classes else "probability"


def tabulate_classes(prefix: str, names: list[str], values: Tensor) -> dict[str, Tensor]:
    """Returns the column `prefix`_NAME of `values`, shaped [N, classes], for each of `names`."""
    return {f"{prefix}_{name}": column for name, column in zip(names, values.T, strict=True)}
