"""A Hugging Face classifier or reward model as a reward."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING, AutoModelForSequenceClassification

from lit_rlhf.errors import UsageError, require_choice, require_positive, warn
from lit_rlhf.host import ModelSource
from lit_rlhf.models.loading import context_length, load_config, load_model, load_tokenizer
from lit_rlhf.models.network import place_model
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ParallelDims, active_dims
from lit_rlhf.rewards.base import Reward
from lit_rlhf.rollout import Prompt, Sample


class ClassifierReward(Reward):
    """Scores prompt and response with a Hugging Face reward model or classifier, in its own tokenizer and template.

    A decoder gives its score at the last token, so that must be the one it was trained on. With a chat template, it is
    the last token that the template writes. A reward model without one is read at a closing EOS, as TRL's
    `RewardTrainer` and OpenRLHF train it; if its config pads with EOS, transformers reads the token before, in training
    as here. A classifier with `label` is read at the response's last token. A folder does not say how its model was
    trained, so `add_eos` overrules this.

    The model is sharded, offloaded and computed in half precision whenever the policy is.

    Args:
        model: A sequence classification model, by name or path.
        label: The class whose probability is the score. Leave it out for a reward model with one output.
        include_prompt: Whether the model reads the prompt too.
        add_eos: Read the score at a closing EOS token. By default, in a decoder with one output and no chat template.
        batch_responses: Responses in one forward pass.
        trust_remote_code: Whether to run code from the model's repository.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_model = True

    def __init__(
        self,
        model: str,
        label: str | None = None,
        *,
        include_prompt: bool = True,
        add_eos: bool | None = None,
        batch_responses: int = 32,
        trust_remote_code: bool = False,
        name: str = "classifier",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name, weight)
        require_positive(batch_responses=batch_responses)
        self.source = ModelSource(model, trust_remote_code)
        self.label = label
        self.include_prompt, self.add_eos = include_prompt, add_eos
        self.batch_responses = batch_responses

    def check(self, prompts: Sequence[Prompt]) -> None:
        config = load_config(self.source)
        if load_tokenizer(self.source).eos_token_id is None and self.add_eos:
            raise UsageError(f"add_eos is set, but the tokenizer of {self.source.name} has no EOS token.")
        if config.architectures and not any("Classification" in name for name in config.architectures):
            raise UsageError(f"{self.source.name} is a {config.architectures[0]}, with no trained head to score with.")
        labels = list(config.id2label.values())
        if self.label is not None:
            require_choice(f"The label of {self.source.name}", self.label, labels)
        elif len(labels) > 1:
            raise UsageError(f"{self.source.name} has several classes. Set label to one of {', '.join(labels)}.")

    def start(self, device: torch.device) -> None:
        self.tokenizer = load_tokenizer(self.source)
        self.dims = active_dims().fsdp_only() if active_dims().device == device else ParallelDims(device)
        self.is_sharded = self.dims.is_sharded
        self.model = load_model(AutoModelForSequenceClassification, self.source, self.dims).requires_grad_(False)
        place_model(self.model.eval(), self.dims)
        self.limit = min(self.tokenizer.model_max_length, context_length(self.model.config) or 2**31)
        # The end of a text holds the response, so a text that is too long loses its start.
        self.tokenizer.truncation_side = "left"
        adds_eos = self._was_trained_with_eos() if self.add_eos is None else self.add_eos
        self._ending = [self.tokenizer.eos_token_id] if adds_eos else []

    def close(self) -> None:
        vars(self).pop("model", None)

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        rows: list[list[int]] = []

        def encode() -> int:
            rows.extend(self._encode(sample) for sample in samples)
            return len(rows)

        most = max(ranks.gather(encode)) if self.is_sharded else encode()
        by_length = sorted(range(len(rows)), key=lambda row: len(rows[row]))
        scores = torch.zeros(len(rows))
        for start in range(0, most, self.batch_responses):
            batch = by_length[start : start + self.batch_responses]
            with self.dims.autocast():  # a rank with nothing left still runs the pass, or FSDP2 would hang
                scores[batch] = self._score([rows[row] for row in batch] or [[0]])[: len(batch)].cpu()
        return scores.tolist()

    def _was_trained_with_eos(self) -> bool:
        """TRL and OpenRLHF close plain text with it. A classifier's trainer does not."""
        kind = type(self.model.config)
        is_decoder = kind in MODEL_FOR_CAUSAL_LM_MAPPING and kind not in MODEL_FOR_MASKED_LM_MAPPING
        is_plain = not self.tokenizer.chat_template and self.tokenizer.eos_token_id is not None
        return is_decoder and is_plain and self.label is None

    def _encode(self, sample: Sample) -> list[int]:
        prompt = sample.prompt.content if self.include_prompt else ""
        templated, answer = bool(self.tokenizer.chat_template), {"role": "assistant", "content": sample.response}
        if templated:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            text = self.tokenizer.apply_chat_template([*messages, answer], tokenize=False)
        elif isinstance(prompt, str):
            text = prompt + sample.response
        else:
            text = "\n\n".join(message["content"] for message in [*prompt, answer])
        text, room = text.rstrip("\n") if templated and self._ending else text, self.limit - len(self._ending)
        ids = self.tokenizer.encode(text, add_special_tokens=not templated, truncation=True, max_length=room)
        if len(ids) == room:
            warn(f"{self.source.name} reads {self.limit} tokens at most; longer texts lose their start.")
        ids += self._ending if ids[-1:] != self._ending else []
        return ids or [self.tokenizer.eos_token_id or 0]

    def _score(self, rows: list[list[int]]) -> Tensor:
        config = self.model.config.get_text_config()
        own = config.pad_token_id
        if own is not None and not (self.add_eos and [own] == self._ending):
            return self._padded_score(rows, own)
        # A decoder reads the last token that is no padding. So lend it a pad id that ends no row.
        config.pad_token_id = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        try:
            return self._padded_score(rows, config.pad_token_id)
        finally:
            config.pad_token_id = own

    def _padded_score(self, rows: list[list[int]], pad_id: int) -> Tensor:
        width, device = max(map(len, rows)), self.dims.device
        ids = torch.tensor([row + [pad_id] * (width - len(row)) for row in rows], device=device)
        mask = torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device)
        logits = self.model(input_ids=ids, attention_mask=mask).logits.float()
        if self.label is None:
            return logits[:, 0]
        config = self.model.config
        independent = logits.shape[-1] == 1 or config.problem_type == "multi_label_classification"
        column = next(index for index, label in config.id2label.items() if label == self.label)
        return (logits.sigmoid() if independent else logits.softmax(-1))[:, column]
