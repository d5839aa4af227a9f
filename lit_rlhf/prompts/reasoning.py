"""Finds the reasoning in a response's tokens, where its plain text has lost the marks or never had them."""

import re
from collections.abc import Callable
from contextlib import suppress

from transformers import PreTrainedTokenizerBase

from lit_rlhf.errors import UsageError
from lit_rlhf.reasoning import KNOWN_MARKS, THINK, Marks, with_think_tags
from lit_rlhf.rollout import Messages, Prompt, TokenIds

PROMPT_TAIL = 32  # tokens
_QUESTION, _THOUGHT, _ANSWER = "\ue001", "\ue002", "\ue003"  # private characters, to be found in a template's output
_FIELDS = ("reasoning_content", "thinking", "reasoning")
_LAST_TAG = re.compile(r"(?:<[^<>]+>|\[[^\[\]]+\])\w*$")

Render = Callable[[Messages, bool], str]  # with or without the generation prompt


class ReasoningFinder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, render: Render) -> None:
        self.tokenizer, self.marks = tokenizer, [*KNOWN_MARKS]
        with suppress(UsageError):  # no template, or one that refuses these messages
            self.marks[:0] = _template_marks(render)
        self.special = {id_: token.content for id_, token in tokenizer.added_tokens_decoder.items() if token.special}

    def __call__(self, prompt: Prompt, ids: TokenIds, response: str) -> str | None:
        """The response with its reasoning in think tags, if that is not how it reads already."""
        special = [self.special[id_] for id_ in self.special.keys() & ids]
        whole = self._decode(ids) if special else response
        marked = with_think_tags(whole, self._decode(prompt.ids[-PROMPT_TAIL:]), self.marks)
        if marked == whole and not set(special) & set(THINK):
            return None
        for token in sorted(set(special) - set(THINK), key=len, reverse=True):
            marked = marked.replace(token, "")
        return marked

    def _decode(self, ids: TokenIds) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))


def _template_marks(render: Render) -> list[Marks]:
    """What the template writes around a message's reasoning, if it writes that at all."""
    question = {"role": "user", "content": _QUESTION}
    answer = {"role": "assistant", "content": _ANSWER}
    conversations = [question], [question, answer], [question, answer | dict.fromkeys(_FIELDS, _THOUGHT)]
    asked, plain, reasoned = (render(each, len(each) == 1).rpartition(_QUESTION)[2] for each in conversations)
    before, _, rest = reasoned.partition(_THOUGHT)
    if _ANSWER not in rest:
        return []
    opening = before.removeprefix(asked).strip() if before.startswith(asked) else ""
    if not opening and (tag := _LAST_TAG.search(before.rstrip())):  # the generation prompt opens it, or skips it
        opening = tag[0]
    closing, lead = rest.partition(_ANSWER)[0].strip(), plain.partition(_ANSWER)[0].removeprefix(asked)
    if not opening or not closing or opening in closing:
        return []
    return [Marks(opening, closing, lead if closing.endswith(lead) and lead != closing else "")]
