"""Whether a model can read the policy's token ids. This loads no weights."""

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import load_causal_config, load_tokenizer


def require_same_vocabulary(role: str, model: ModelSource, policy: ModelSource) -> None:
    load_causal_config(model)
    if not load_tokenizer(policy).get_vocab().items() <= load_tokenizer(model).get_vocab().items():
        raise UsageError(
            f"The {role} {model.name} has another vocabulary than the policy {policy.name}, "
            "whose token ids it must read. Choose one from the same family."
        )


def check_teacher(teacher: ModelSource, policy: ModelSource) -> None:
    """It must have a logit for every token that can be sampled, even one that only pads the embedding."""
    require_same_vocabulary("teacher", teacher, policy)
    known, sampled = (load_causal_config(source).get_text_config().vocab_size for source in (teacher, policy))
    if known < sampled:
        raise UsageError(
            f"The teacher {teacher.name} has a vocabulary of {known} tokens, but the policy's has {sampled}."
        )
