"""What the study's two models share: a tokenizer of whole words, and a short schooling on made-up text."""

from collections.abc import Callable

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedModel, PreTrainedTokenizerFast

END = "</s>"


def word_tokenizer(words: list[str]) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, pad_token=END)


def pretrain(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, texts: Callable[[int], list[str]], steps: int
) -> None:
    """`texts` gives each step's batch."""
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    longest = model.config.max_position_embeddings
    for step in range(steps):
        batch = tokenizer(texts(step), padding=True, truncation=True, max_length=longest, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
