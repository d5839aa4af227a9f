"""Works out and checks what follows from the options of sampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lit_rlhf.engines import Completion, Sampling
from lit_rlhf.errors import UsageError, warn
from lit_rlhf.prompts.batches import TrainingBatches
from lit_rlhf.rollout import TokenIds
from lit_rlhf.truncation import TopKTopP


@dataclass(frozen=True)
class ContextBudget:
    """How a model's positions are shared between prompt and response. All in tokens."""

    context: int | None
    response: int

    def for_prompt(self, wanted: int | None) -> int | None:
        if self.context is None:
            return wanted
        if (room := self.context - self.response) < 1:
            raise UsageError(
                f"max_new_tokens is {self.response}, which leaves no room for a prompt "
                f"in the model's {self.context} positions."
            )
        return min(room, wanted or room)

    def for_engine(self, prompt: int, batches_turns: bool) -> int:
        """Where episodes that have come unequally far share a batch and its limit of tokens, they may overshoot."""
        longest = prompt + self.response * (2 if batches_turns else 1)
        return min(longest, self.context or longest)


def stop_strings(given: str | Sequence[str]) -> tuple[str, ...]:
    stops = (given,) if isinstance(given, str) else tuple(given)
    if "" in stops:
        raise UsageError("stop_strings holds an empty string, which would end every response at once.")
    return stops


def without_stop_token(ids: TokenIds, sampling: Sampling) -> TokenIds:
    return ids[:-1] if ids and ids[-1] in sampling.stop_ids else ids


def cut_at_stop_string(completion: Completion, seam: int, sampling: Sampling, tokenizer: Any) -> Completion:
    """One that was sampled in two pieces may hold a stop string across the seam, which the engine could not see."""
    reach = max((len(stop.encode()) for stop in sampling.stop_strings), default=0)  # a token holds a byte or more
    for end in range(seam + 1, min(seam + reach, len(completion.ids)) + 1):
        text = tokenizer.decode(list(completion.ids[max(seam - reach, 0) : end]))
        if any(stop in text for stop in sampling.stop_strings):
            return completion.cut(end, "stop")
    return completion


def for_validation(
    training: Sampling, samples: int, temperature: float | None, truncation: TopKTopP, max_new_tokens: int | None
) -> Sampling:
    if temperature is None:
        temperature = training.temperature if samples > 1 else 0.0
    if temperature == 0 and samples > 1:
        warn(f"At val_temperature 0, a prompt's {samples} validation responses are all the same.")
    if temperature == 0 and truncation:
        warn("val_top_p and val_top_k have no effect on greedy validation. Set val_temperature.")
    tokens = max_new_tokens or training.max_new_tokens
    return replace(training, max_new_tokens=tokens, temperature=temperature, truncation=truncation)


def banning(sampling: Sampling, tokens: tuple[int, ...]) -> Sampling:
    return replace(sampling, truncation=replace(sampling.truncation, banned=tokens))


def progress(trainer: Any, epoch_length: int) -> tuple[int, int, float]:
    """Iterations done, iterations planned (0 if there is no end), and epochs done."""
    limits = [limit for limit in (trainer.max_steps, (trainer.max_epochs or 0) * epoch_length) if limit > 0]
    return trainer.global_step, min(limits, default=0), trainer.global_step / max(epoch_length, 1)


def check_training(batches: TrainingBatches, sampling: Sampling, has_reference: bool) -> None:
    if not batches:
        raise UsageError(
            f"prompts_per_iteration is {batches.size}, but the training files hold only "
            f"{len(batches.prompts)} prompts. Lower it; samples_per_prompt gives more responses."
        )
    if sampling.truncation.ranks_tokens and has_reference:
        option = "top_p" if sampling.truncation.top_k is None else "top_k"
        warn(f"With {option}, the KL to the reference is measured on the kept tokens alone, so kl/ref can be negative.")
