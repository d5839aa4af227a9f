"""A conversation with a model, outside any run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, TextStreamer

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.images import IMAGE_MARK, ImageFile
from lit_rlhf.models.adapter_source import merged
from lit_rlhf.models.loading import (
    context_length,
    explained,
    load_causal_config,
    load_tokenizer,
    model_class,
    stop_token_ids,
)
from lit_rlhf.models.processor import Processor
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.prompts.image_column import count_marks, mismatch
from lit_rlhf.rollout import Messages, Prompt


class Conversation:
    """A model with no chat template continues each line as text, and has no memory."""

    def __init__(
        self,
        source: ModelSource,
        system_prompt: str | None,
        template_args: Mapping[str, Any],
        is_plain: bool,
        max_new_tokens: int,
        temperature: float,
        top_p: float,
        seed: int,
    ) -> None:
        config, self.tokenizer = load_causal_config(source), load_tokenizer(source)
        if any(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            raise UsageError(f"{source.name} is a reward model, which writes nothing. `lit-rlhf score` tries one.")
        self.is_chat = not is_plain and bool(self.tokenizer.chat_template or system_prompt)
        self.processor, system = Processor(source), system_prompt if self.is_chat else None
        self.encoder = PromptEncoder(
            self.tokenizer, self.is_chat, system, template_args=template_args, processor=self.processor
        )
        self.context, self.max_new_tokens = context_length(config) or 2**31, max_new_tokens
        self.stop_ids, self.messages = stop_token_ids(source, self.tokenizer), Messages()
        self.images: list[tuple[ImageFile, ...]] = []  # of each earlier exchange

        device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
        if device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
            dtype = torch.bfloat16
        with explained(source):
            options = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
            kind = model_class(AutoModelForCausalLM, replace(source, processor=self.processor), config)
            self.model = kind.from_pretrained(merged(source).name, **options).to(device)
        # In place of the model's own settings, such as a repetition penalty, which it was not trained under.
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
        self.model.generation_config = GenerationConfig(
            eos_token_id=sorted(self.stop_ids) or None, pad_token_id=0, **sampling
        )
        torch.manual_seed(seed)

    def forget(self) -> None:
        self.messages, self.images = [], []

    def image(self, path: str) -> ImageFile:
        """For `answer`, if the file and the model allow."""
        image = ImageFile.checked(str(Path(path).expanduser().absolute()), "The line")
        self.processor.record_images([image])
        return image

    def answer(self, line: str, show: Callable[[str], None] | None = None, images: Sequence[ImageFile] = ()) -> str:
        """`show` gets the answer piece by piece. The images go before the line, unless it marks their places."""
        if images and (marks := count_marks(line)) != len(images):
            if marks:
                raise mismatch("The line", marks, len(images))
            line = IMAGE_MARK * len(images) + line
        prompt = self._prompt(line, tuple(images))
        ids = torch.tensor([prompt.ids], device=self.model.device)
        written = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            **self._image_inputs(prompt, ids),
            max_new_tokens=min(self.max_new_tokens, self.context - len(prompt.ids)),
            streamer=show and _Streamer(self.tokenizer, show),
        )[0, len(prompt.ids) :].tolist()
        text = decode_response(self.tokenizer, prompt, tuple(token for token in written if token not in self.stop_ids))
        self.messages += [{"role": "user", "content": line}, {"role": "assistant", "content": text}] * self.is_chat
        self.images += [tuple(images)] * self.is_chat
        return text

    def _image_inputs(self, prompt: Prompt, ids: torch.Tensor) -> dict[str, Any]:
        if not prompt.images:
            return {}
        inputs = self.processor.plain_inputs(ids, prompt.images, self.model.dtype)
        return inputs | {"suppress_tokens": list(self.processor.reserved_ids)}

    def _prompt(self, line: str, images: tuple[ImageFile, ...]) -> Prompt:
        """The oldest exchanges go first, where the model has no room for all."""
        while True:
            content = [*self.messages, {"role": "user", "content": line}] if self.is_chat else line
            prompt = Prompt(content, origin="The line", images=sum(self.images, ()) + images)
            prompt = self.encoder.expand(prompt) if prompt.images else self.encoder.tokenise([prompt])[0]
            if not self.messages or len(prompt.ids) + min(self.max_new_tokens, self.context // 2) <= self.context:
                break
            del self.messages[:2], self.images[0]
        if len(prompt.ids) >= self.context:
            raise UsageError(f"The line has {len(prompt.ids)} tokens, but the model reads only {self.context}.")
        return prompt


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.show = show

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.show(text)
