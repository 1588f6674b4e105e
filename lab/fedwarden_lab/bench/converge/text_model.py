"""The LoRA workload: a pretrained encoder that sorts WordNet's definitions by subject."""

import re
from pathlib import Path

import torch
from torch import nn

from fedwarden_common.data.batches import Batch
from fedwarden_common.errors import DataError
from fedwarden_lab.extras import require_package

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = {"08": "body", "18": "person", "21": "possession", "26": "state"}
"""Class names by the number of WordNet's lexicographer file."""
TOKEN_COUNT = 12
EXAMPLES_PER_SUBJECT = 1000


def build_model() -> nn.Module:
    """Return the encoder with rank-8 adapters and a new head, which alone are trainable."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, logging

    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    encoder = AutoModelForSequenceClassification.from_pretrained(
        MODEL_NAME, num_labels=len(SUBJECTS)
    )
    config = LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["query", "value"])
    return get_peft_model(encoder, config)


def read_definitions(wordnet_directory: Path) -> Batch:
    """Return the first TOKEN_COUNT tokens of noun definitions, and their index in SUBJECTS."""
    if not (path := wordnet_directory / "data.noun").is_file():
        raise DataError(
            f"There is no file {path}. Install the Debian package wordnet-base, or pass "
            "WordNet's directory as --wordnet."
        )
    require_package("peft", "lab")
    from transformers import AutoTokenizer

    entries = re.findall(r"^\d{8} (\d\d) n .*? \| ([^;\n]+)", path.read_text(), re.MULTILINE)
    texts = []
    for subject in SUBJECTS:
        definitions = [text.strip() for number, text in entries if number == subject]
        texts += definitions[:: len(definitions) // EXAMPLES_PER_SUBJECT][:EXAMPLES_PER_SUBJECT]
    tokens = AutoTokenizer.from_pretrained(MODEL_NAME)(
        texts, padding=True, truncation=True, max_length=TOKEN_COUNT, return_tensors="pt"
    )
    inputs = {name: tokens[name] for name in ("input_ids", "attention_mask")}
    return inputs, torch.arange(len(SUBJECTS)).repeat_interleave(EXAMPLES_PER_SUBJECT)
