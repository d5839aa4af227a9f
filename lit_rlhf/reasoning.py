"""Where a response's reasoning is. Models mark it in many ways, which are all rewritten as <think> and </think>."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str
    answer: str = ""  # what stands before an answer that had no reasoning


THINK = Marks("<think>", "</think>")
KNOWN_MARKS = (
    THINK,
    Marks("[THINK]", "[/THINK]"),  # Mistral
    Marks("<|channel>thought", "<channel|>"),  # Gemma
    Marks("<seed:think>", "</seed:think>"),
    Marks("◁think▷", "◁/think▷"),  # Kimi
    Marks(  # gpt-oss
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|channel|>final<|message|>",
    ),
)
_FINAL_WITH_FORMAT = re.compile(r"<\|channel\|>final ?<\|constrain\|>\w+<\|message\|>")
_AFTER_OPENING = re.compile(
    r"(?is)assistant\W{0,4}<think>((?:(?!assistant).){1,500})\Z"
)  # the prompt has begun to reason


def with_think_tags(response: str, prompt: str = "", marks: Sequence[Marks] = KNOWN_MARKS) -> str:
    """`prompt` is the text that the response continues, which may have opened the reasoning."""
    response = _FINAL_WITH_FORMAT.sub("<|channel|>final<|message|>", response)
    for each in marks:
        response = response.replace(each.closing, THINK.closing).replace(each.opening, THINK.opening)
        response = response.removeprefix(each.answer)
    is_open = prompt.rstrip().endswith(tuple(each.opening for each in marks))
    if is_open and not response.lstrip().startswith(THINK.opening):
        return THINK.opening + prompt[len(prompt.rstrip()) :] + response
    words = _AFTER_OPENING.search(prompt)
    return THINK.opening + response if words and THINK.closing not in words[1] else response


def after_reasoning(response: str) -> str:
    """What follows the reasoning block. One that never closes leaves nothing."""
    return with_think_tags(response).rpartition(THINK.closing)[2].partition(THINK.opening)[0]
