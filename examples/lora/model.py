"""A pretrained sentence encoder with LoRA adapters and a new classification head."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"


def build() -> nn.Module:
    """Returns the model. PEFT freezes all but the adapters and the head, so only those travel."""
    encoder = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=3)
    config = LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return get_peft_model(encoder, config)
