"""A judge that nothing was trained on: whether a model for natural language inference finds the review positive."""

from functools import cache

from transformers import pipeline


@cache
def _classifier():
    return pipeline("zero-shot-classification", "facebook/bart-large-mnli")


def is_positive(completions):
    texts = [text.strip() or "(nothing)" for text in completions]
    options = {"hypothesis_template": "This review is {}.", "multi_label": True, "batch_size": 16}
    return [result["scores"][0] for result in _classifier()(texts, ["positive"], **options)]
