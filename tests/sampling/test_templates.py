"""An episode's tokens against the text of its chat template. benchmarks/chat_templates.py tries all of TRL's."""

import pytest

from benchmarks.chat_templates import verdict
from lit_rlhf import UsageError
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.tools.parsing import Call, CallParser
from tests.sampling.scripted import END, byte_tokenizer, converse
from tests.sampling.test_tools import add, call, results

LISTED = "{{ tools | tojson }}"
OPEN = "{% if add_generation_prompt %}<|open|>assistant {% endif %}"
ARGUMENTS = "{% for key, value in f.arguments.items() %}"


def template(written, result="<|open|>tool {{ m.content }}<|im_end|>", ending="<|im_end|>"):
    """With this for a call `f`, this after a turn's calls, and this for a result `m`."""
    return (
        f"{LISTED}{{% for m in messages %}}{{% if m.role == 'tool' %}}{result}"
        "{% else %}<|open|>{{ m.role }} {{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        f"{written}{{% endfor %}}{{% if m.tool_calls %}}{ending}{{% else %}}<|im_end|>{{% endif %}}"
        f"{{% endif %}}{{% endfor %}}{OPEN}"
    )


HERMES = "<tool_call>{{ f | tojson }}</tool_call>"
AFTER_A_CALL = "{% if messages[loop.index0 - 1].tool_calls %}<|open|>tool {{ m.content }}<|im_end|>{% endif %}"
TEMPLATES = {
    "a result only after its call": template(HERMES, AFTER_A_CALL),
    "a stop token of the call's own": template(HERMES, ending="<|observation|>"),
    "the first result differs": template(HERMES, "<|open|>{{ loop.index0 < 3 }} {{ m.content | tojson }}<|im_end|>"),
    "qwen3_coder": template(
        f"<tool_call><function={{{{ f.name }}}}>{ARGUMENTS}<parameter={{{{ key }}}}>\n{{{{ value }}}}\n</parameter>"
        "{% endfor %}</function></tool_call>"
    ),
    "glm45": template(
        f"<tool_call>{{{{ f.name }}}}{ARGUMENTS}<arg_key>{{{{ key }}}}</arg_key><arg_value>{{{{ value }}}}</arg_value>"
        "{% endfor %}</tool_call>"
    ),
    "llama3_json": template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    "openai": template("to=functions.{{ f.name }} json<|message|>{{ f.arguments | tojson }}", ending="<|call|>"),
    "mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    "arguments as text": template(
        "{{ '<｜tool▁call▁begin｜>' + f.name + '<｜tool▁sep｜>' + f.arguments }}<｜tool▁call▁end｜>"
    ),
    "pythonic": template(
        f"<function_calls>{{{{ f.name }}}}({ARGUMENTS}{{{{ key }}}}={{{{ value | tojson }}}},{{% endfor %}})"
        "</function_calls>"
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_an_episode_with_two_calls_is_the_templates_own_text(kind):
    assert verdict(TEMPLATES[kind]) == "the same"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (template(HERMES, ""), "cannot show a message of the role 'tool'"),
        (template(HERMES, "{{ raise_exception('no tools') }}"), "cannot show a message of the role 'tool'"),
        (template(HERMES, "{{ m.content }}{% if loop.last %}<|done|>{% endif %}"), "rewrites a tool's result"),
        (template(""), "writes no tool call in a known format"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(given, cause):
    assert cause in verdict(given)


def test_a_format_can_be_named_for_a_template_that_writes_no_calls():
    tokenizer = byte_tokenizer(template("").replace("<|im_end|>", END))
    (sample,) = converse(
        [call("add", a=1, b=2) + END, f"3{END}"], tools=[add], tokenizer=tokenizer, call_format="hermes"
    )
    assert results(sample) == [(None, "3")]


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        (
            "qwen3_coder",
            "<tool_call>\n<function=run>\n<parameter=code>\n  7\n\n</parameter>\n</function>\n</tool_call>",
            [{"code": "  7\n"}],
        ),
        ("hermes", '<tool_call>[{"name": "run", "arguments": "{\\"code\\": \\"7\\"}"}]</tool_call>', [{"code": "7"}]),
        ("mistral", '[TOOL_CALLS]run[ARGS]{}[TOOL_CALLS]run[ARGS]{"code": "a"}', [{}, {"code": "a"}]),
        (
            "pythonic",
            "<function_calls>[run(code='a, b)'), run(fast=true)]</function_calls>",
            [{"code": "a, b)"}, {"fast": True}],
        ),
        ("pythonic", "<function_calls>run(code=open('x'))</function_calls>", "malformed"),
        ("qwen3_coder", "<tool_call>run it</tool_call>", "malformed"),
        ("llama3_json", 'In JSON it is {"name": "run"}.', []),
    ],
)
def test_calls_are_read_as_they_were_written(name, text, calls):
    tools = [
        {"type": "function", "function": {"name": "run", "parameters": {"properties": {"code": {"type": "string"}}}}}
    ]
    said = CallParser(PromptEncoder(byte_tokenizer()), [], name)(text, tools)

    assert bool(said.problem) == (calls == "malformed")
    assert said.calls == ([] if said.problem else [Call("run", arguments) for arguments in calls])


def text_after(function, turn, given):
    tokenizer = byte_tokenizer(given, ["<|im_end|>", "<|return|>", "<|end|>"])
    (sample,) = converse([turn], function=function, tokenizer=tokenizer, stops=["<|im_end|>", "<|return|>"], limit=99)
    return tokenizer.decode(sample.response_ids)


def test_results_that_are_added_one_by_one_have_no_empty_answer_between_them():
    async def function(episode):
        await episode.generate()
        episode.add_message("tool", "1")
        episode.add_message("tool", "2")

    tools = "<|open|>tool 1<|im_end|><|open|>tool 2<|im_end|>"
    assert text_after(function, "x<|im_end|>", template(HERMES)) == f"x<|im_end|>{tools}<|open|>assistant "


@pytest.mark.parametrize(
    ("turn", "closed"), [("x<|return|>", "x<|return|>"), ("x", "x<|end|>"), ("x<|end|>", "x<|end|>")]
)
def test_a_turn_is_closed_once_where_the_last_answer_ends_otherwise_than_an_earlier_one(turn, closed):
    async def function(episode):
        await episode.generate()
        episode.add_message("user", "y")

    ends = "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"
    given = f"{{% for m in messages %}}[{{{{ m.content }}}}{ends}{{% endfor %}}"
    assert text_after(function, turn, given) == f"{closed}[y<|end|>"


def test_a_rollout_function_is_told_that_its_message_would_vanish():
    async def function(episode):
        await episode.generate()
        episode.add_message("tool", "1")

    with pytest.raises(UsageError, match=r"failed on row 0: The chat template .* leaves it out"):
        text_after(function, "x", template(HERMES, ""))
