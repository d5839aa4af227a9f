import itertools
from functools import partial

import huggingface_hub
import pytest
from transformers import AutoModelForSequenceClassification

from lit_rlhf.models import loaded
from tests.cli.conftest import command, config  # noqa: F401
from tests.tasks.tasks import TaskRun, byte_tokenizer
from tests.tiny import build_model


@pytest.fixture
def train(tmp_path, tiny):
    numbers = itertools.count()

    def train(task, policy=None, folder=None, **options):
        return TaskRun(task, folder or tmp_path / f"task{next(numbers)}", policy or tiny("llama"), **options)

    return train


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """A tiny reward model, whose head is not 0."""
    return build_model(
        tmp_path_factory.mktemp("scorer"), "llama", auto_class=AutoModelForSequenceClassification, num_labels=1
    )


@pytest.fixture(scope="session")
def chatty(tmp_path_factory):
    """A tiny model that reads bytes, and whose template closes a turn with another token than its EOS."""
    folder, tokenizer = tmp_path_factory.mktemp("chatty"), byte_tokenizer()
    build_model(
        folder, "llama", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, max_position_embeddings=512
    )
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        file.unlink()
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def scratch_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(loaded, "cached_assets_path", partial(huggingface_hub.cached_assets_path, assets_dir=tmp_path))
