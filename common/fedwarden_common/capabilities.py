"""The capabilities that a client declares in `DescribeRequest` and `Hello`."""

from fedwarden_common.data.contract import FEATURES

EVALUATION = "evaluation"
"""The client understands `Directive.evaluations`. No run requires it."""
ADAMW, FEDPROX, CONFIG, LOCAL_TENSORS = "adamw", "fedprox", "config", "local_tensors"
"""Each is required by a run whose settings use it."""
CAPABILITIES = (*FEATURES, EVALUATION, ADAMW, FEDPROX, CONFIG, LOCAL_TENSORS)
"""All that this version implements."""
