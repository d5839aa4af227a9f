"""Plays an episode with two tool calls under each chat template in a folder, such as TRL's trl/chat_templates.

    python -m benchmarks.chat_templates FOLDER

A scripted policy writes each turn as the template does. The episode must equal the template's own text of the whole
conversation, but for reasoning, or the template must be refused.
"""

import json
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

from transformers.utils import get_json_schema

from lit_rlhf import UsageError
from lit_rlhf.prompts.between_turns import tool_call
from tests.sampling.scripted import byte_tokenizer, converse

# A template does not say where its model stops. These are the stop tokens in the models' generation configs.
STOPS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|tool_response>"),
    *("<|observation|>", "<|user|>", "<|call|>", "<|return|>", "</assistant>", "<|eot|>", "<end_of_turn>"),
    *("<|content_model_end_sampling|>", "<|endoftext|>"),
)
EMPTY_REASONING = re.compile(r"</?think>\s*|<\|channel>thought\n<channel\|>")
CALLS = [{"place": "north pier", "depth": 3}, {"place": "south pier", "depth": 12}]
ANSWER = "It is cold."


def measure(place: str, depth: int) -> str:
    """Measures the water.

    Args:
        place: Where.
        depth: In metres.
    """
    return f"{depth + 1} degrees at the {place}"


def conversation(as_text: bool) -> list[dict]:
    messages: list[dict] = [{"role": "user", "content": "Go."}]
    for number, arguments in enumerate(CALLS):
        call = tool_call("measure", json.dumps(arguments) if as_text else arguments, f"call{2 * number:05}")
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append(
            {"role": "tool", "name": "measure", "tool_call_id": call["id"], "content": measure(**arguments)}
        )
    return [*messages, {"role": "assistant", "content": ANSWER}]


def script(tokenizer: Any, messages: list[dict]) -> tuple[list[str], str]:
    """The policy's three turns, and the whole text."""

    def render(count: int, is_open: bool) -> str:
        tools = [get_json_schema(measure)]
        return tokenizer.apply_chat_template(messages[:count], tools, add_generation_prompt=is_open, tokenize=False)

    turns = []
    for count, said in ((1, "north pier"), (3, "south pier"), (5, ANSWER)):
        asked, text = render(count, True), render(count + 2, count < 5)
        before = "Go." if count == 1 else messages[count - 1]["content"]
        opening, text = asked.rpartition(before)[2], text.partition(before)[2]
        while not text.startswith(opening):  # it opened reasoning, which the finished turn lacks
            opening = opening[: opening.rindex("<")]
        text = text.removeprefix(opening)
        stop = re.compile("|".join(map(re.escape, STOPS))).search(text, text.index(said))
        turns.append(text[: stop.end()] if stop else text + "<|user|>")  # GLM's answer ends with the next role
    return turns, render(6, False)


def verdict(template: str) -> str:
    special = [*STOPS, *sorted(set(re.findall(r"<\|[\w ]+\|>|<｜[^<>｜]+｜>", template)) - set(STOPS))]
    tokenizer = byte_tokenizer(template, special)
    tokenizer.bos_token = "<s>"
    turns, whole = ["</s>"], ""
    for as_text in (False, True):
        try:
            turns, whole = script(tokenizer, conversation(as_text))
            break
        except Exception:  # the product must then refuse it
            continue
    try:
        (sample,) = converse(turns, tools=[measure], tokenizer=tokenizer, stops=STOPS)
    except UsageError as error:
        return f"refused: {str(error).partition('. ')[0]}"
    # GLM closes its last answer with the next role's token, which only some of its templates write.
    played, whole = (
        text.removesuffix("<|user|>") for text in (tokenizer.decode(sample.prompt.ids + sample.response_ids), whole)
    )
    if played.rstrip() == whole.rstrip():
        return "the same"
    if EMPTY_REASONING.sub("", played).rstrip() == EMPTY_REASONING.sub("", whole).rstrip():
        return "the same but for reasoning"
    return f"DIFFERENT\n{played.partition('Go.')[2]!r}\n{whole.partition('Go.')[2]!r}"


def main(folder: str) -> None:
    warnings.simplefilter("ignore")
    names = defaultdict(list)
    for path in sorted(Path(folder).glob("*.jinja")):
        names[verdict(path.read_text())].append(path.stem)
    for outcome, templates in names.items():
        print(f"{len(templates)} {outcome}\n    {' '.join(templates)}")
    sys.exit(any(outcome.startswith("DIFFERENT") for outcome in names))


if __name__ == "__main__":
    main(*sys.argv[1:])
