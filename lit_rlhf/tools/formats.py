"""How each family of models writes a tool call, as response templates for transformers' parser."""

from typing import Any, NamedTuple


class CallFormat(NamedTuple):
    template: dict[str, Any]
    marks: tuple[str, ...] = ()  # a turn that holds one of these meant to call a tool


def _format(marks: str, opening: str, closing: str, content: str = "json", **content_args: Any) -> CallFormat:
    calls = {"open_pattern": opening, "close_pattern": closing, "repeats": True, "content": content}
    if "?P<name>" in opening:
        calls["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": calls | {"content_args": content_args}, "content": {"content": "text"}}
    return CallFormat({"start_anchor_pattern": r"\Z", "fields": fields}, tuple(marks.split(", ")))


_NEVER = "(?!)"  # the call runs to the end of the turn
_DEEPSEEK_OPEN = "(?:<｜tool▁calls▁begin｜>)?<｜tool▁call▁begin｜>"
_DEEPSEEK_CLOSE = r"<｜tool▁call▁end｜>\s*(?:<｜tool▁calls▁end｜>)?"

# Under vLLM's names, where it has one.
FORMATS = {
    "hermes": _format("<tool_call>", "<tool_call>", "</tool_call>"),
    "qwen3_coder": _format(
        "<tool_call>, <function=",
        r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
        r"</function>\s*</tool_call>",
        "xml-inline",
        tag_pattern=r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>",  # code keeps its indent
    ),
    "glm45": _format(
        "<tool_call>",
        r"<tool_call>(?P<name>[\w.-]+)",
        "</tool_call>",
        "xml-inline",
        tag_pattern=r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    "llama3_json": _format("<|python_tag|>", r'\A\s*(?:<\|python_tag\|>)?\s*(?=\{\s*"(?:name|type)")', _NEVER),
    "openai": _format("to=functions", r"to=functions\.(?P<name>[\w.-]+)[^{]{0,80}?<\|message\|>", r"<\|call\|>"),
    "gemma4": _format(
        "<|tool_call>",
        r"<\|tool_call>call:(?P<name>[\w.-]+)",
        r"<tool_call\|>",
        unquoted_keys=True,
        string_delims=[['<|"|>', '<|"|>']],
    ),
    "mistral": _format(
        "[TOOL_CALLS]", r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]", r"(?=\[TOOL_CALLS\])"
    ),
    "mistral_json": _format("[TOOL_CALLS]", r"\[TOOL_CALLS\]", _NEVER),
    "deepseek_v3": _format(
        "<｜tool▁call",
        _DEEPSEEK_OPEN + r"function<｜tool▁sep｜>(?P<name>[\w.-]+)\s*```json",
        "```" + _DEEPSEEK_CLOSE,
    ),
    "deepseek_v31": _format("<｜tool▁call", _DEEPSEEK_OPEN + r"(?P<name>[\w.-]+)<｜tool▁sep｜>", _DEEPSEEK_CLOSE),
    "invoke": _format(
        "invoke name=",
        r'(?:<[^<>]{0,20}calls>\s*)?<[^<>]{0,20}invoke name="(?P<name>[^"]+)">',
        r"</[^<>]{0,20}invoke>(?:\s*</[^<>]{0,20}calls>)?",
        "xml-inline",
        tag_pattern=r'<[^<>]{0,20}parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</[^<>]{0,20}parameter>',
    ),
    "pythonic": _format(
        "<|tool_call_start|>, <function_calls>",
        r"<\|tool_call_start\|>|<function_calls>",
        r"<\|tool_call_end\|>|</function_calls>",
        "text",
    ),
    "inkling": _format("<|content_invoke_tool_json|>", r"<\|content_invoke_tool_json\|>", r"<\|end_message\|>"),
}
