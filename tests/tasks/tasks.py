"""Tiny rows for each task, and a short way to train on them."""

import random
from pathlib import Path

from lightning.pytorch import seed_everything
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import lit_rlhf
from lit_rlhf import RLHFTrainer
from lit_rlhf.tasks import TASKS
from tests.tiny import Run

SUPERVISED = ("sft", "reward", "dpo")
CHATML = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|shut|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def rows(task, count=8, seed=0):
    """A chosen response is made of the first letters, and a rejected one of the last."""
    stream = random.Random(seed)

    def words(letters, most):
        return "".join(f" {letter}" for letter in stream.choices(letters, k=stream.randint(1, most)))

    pairs = [{"prompt": words("efgh", 4), "chosen": words("abc", 5), "rejected": words("jkl", 7)} for _ in range(count)]
    return [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in pairs] if task == "sft" else pairs


def classes(task):
    return [getattr(lit_rlhf, name) for name in TASKS[task]]


def byte_tokenizer(template=CHATML, special=("<|open|>", "<|shut|>")):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", chat_template=template)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


class TaskRun(Run):
    def __init__(self, task, folder, policy, model=(), data=(), callbacks=(), ckpt_path=None, kind=None, **trainer):
        self.folder, (usual, data_kind) = Path(folder), classes(task)
        seed_everything(0, verbose=False)
        self.module = (kind or usual)(policy, **{"lr": 1e-3} | dict(model))
        self.data = data_kind(**{"train_files": rows(task), "batch_size": 4} | dict(data))
        options = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False} | trainer
        self.trainer = RLHFTrainer(self.folder, callbacks=list(callbacks), **options)
        self.trainer.fit(self.module, datamodule=self.data, ckpt_path=ckpt_path)
