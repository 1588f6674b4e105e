"""Synthetic messages to a bank's help desk, as the dicts that a Hugging Face tokenizer returns."""

import random
from functools import partial

from transformers import AutoTokenizer

TOKENIZER_NAME = "sentence-transformers/all-MiniLM-L6-v2"
OPENINGS = ["", "Hello,", "Please help:", "Good morning,", "Since Monday", "Once again"]
# For each class: the beginnings and the endings of its sentences.
PHRASES = [
    (
        ["the monthly fee", "my invoice", "the interest charge", "the annual bill"],
        ["is too high", "went up", "needs explaining", "costs more than agreed"],
    ),
    (
        ["a thief", "a scammer", "some stranger", "a criminal"],
        ["stole my card", "took my money", "robbed me", "forged my signature"],
    ),
    (
        ["my password", "the sign-in page", "the app login", "my username"],
        ["does not work", "is locked", "shows an error", "needs a reset"],
    ),
]


def generate_messages(count: int, seed: int) -> list[dict[str, object]]:
    """Returns `count` tokenized messages of different lengths. Fedwarden pads each batch."""
    tokenizer, generator = AutoTokenizer.from_pretrained(TOKENIZER_NAME), random.Random(seed)
    items = []
    for label in generator.choices(range(len(PHRASES)), k=count):
        text = " ".join(map(generator.choice, [OPENINGS, *PHRASES[label]]))
        items.append({**tokenizer(text), "labels": label})
    return items


load_validation = partial(generate_messages, 60, seed=0)
load_north = partial(generate_messages, 64, seed=1)
load_south = partial(generate_messages, 48, seed=2)
load_east = partial(generate_messages, 40, seed=3)
