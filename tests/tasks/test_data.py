import csv
import json

import pytest
from transformers import AutoTokenizer

from lit_rlhf import UsageError
from lit_rlhf.data import screening
from lit_rlhf.data.layouts import Layouts
from lit_rlhf.data.turns import TurnEncoder
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt
from tests.tasks.tasks import CHATML, byte_tokenizer, classes
from tests.tiny import write_jsonl

ASKED = "<|open|>user\nHi<|shut|>\n<|open|>assistant\n"


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def marked(tokenizer, sequences):
    """The trained tokens are in brackets."""
    texts = (
        "".join(
            f"[{tokenizer.decode(t)}]" if mark else tokenizer.decode(t)
            for t, mark in zip(each.ids, each.is_trained, strict=True)
        )
        for each in sequences
    )
    return [text.replace("][", "") for text in texts]


@pytest.fixture
def read(chatty):
    def read(task, rows, policy=chatty, **options):
        module, data = classes(task)
        data = data(rows, **options)
        data.prepare(module(policy))
        return [marked(data.tokenizer, data.encoder(row)) for row in data.train_batches.prompts]

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("Hi", "Yes")},
        {"prompt": chat("Hi"), "completion": chat("Hi", "Yes")[1:]},
        {"prompt": chat("Hi"), "completion": "Yes"},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Hi", "input": "", "output": "Yes", "text": "### Instruction: Hi ### Response: Yes"},
        {"question": "Hi", "answer": "Yes"},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"prompt": "Hi", "messages": chat("Hi", "Yes"), "chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")},
        {"messages": [*chat("Hi", "Yes"), {"role": "user", "content": "Bye"}], "prompt": None},
    ],
    ids=lambda row: "-".join(row),
)
def test_layouts_of_demonstrations(read, row):
    assert read("sft", [row]) == [[f"{ASKED}[Yes<|shut|>\n]"]]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("Hi"), "chosen": chat("Hi", "Yes")[1:], "rejected": chat("Hi", "No")[1:]},
        {"chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")},
        {"prompt": "Hi", "chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No"), "score_chosen": 9},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yes", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " Yes", "rejected": " No"},
        {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
        {"system": "", "question": "Hi", "chosen": "Yes", "rejected": "No"},
        {"conversations": [{"from": "human", "value": "Hi"}]}
        | {"chosen": {"from": "gpt", "value": "Yes"}, "rejected": {"from": "gpt", "value": "No"}},
        {"instruction": "Hi"}
        | {"completions": [{"response": text, "overall_score": n} for text, n in (("So", 5), ("Yes", 8), ("No", 2))]},
    ],
    ids=lambda row: "-".join(row),
)
def test_layouts_of_pairs(read, row):
    assert read("dpo", [row]) == [[f"{ASKED}[Yes<|shut|>\n]", f"{ASKED}[No<|shut|>\n]"]]


@pytest.mark.parametrize(
    ("task", "row", "expected"),
    [
        ("sft", {"prompt": "1+1=", "completion": 2}, ["1+1=[2<eos>]"]),
        ("sft", {"prompt": "a", "completion": "b<eos>"}, ["a[b<eos>]"]),
        ("sft", {"text": "ab"}, ["[ab<eos>]"]),
        ("sft", {"instruction": "Add", "input": "1 2", "output": "3"}, ["Add\n\n1 2[\n\n3<eos>]"]),
        ("dpo", {"chosen": "Sky is blue", "rejected": "Sky is black"}, ["Sky is[ blue<eos>]", "Sky is[ black<eos>]"]),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": ""}, ["a[b<eos>]", "a[<eos>]"]),
        (
            "dpo",
            {"chosen": "\n\nHuman: a\n\nAssistant: I do", "rejected": "\n\nHuman: a\n\nAssistant: I can"},
            ["\n\nHuman: a\n\nAssistant:[ I do<eos>]", "\n\nHuman: a\n\nAssistant:[ I can<eos>]"],
        ),
    ],
)
def test_plain_text(read, task, row, expected):
    assert read(task, [row], chat=False) == [expected]


def test_a_system_message_a_history_and_a_turn_of_weight_0(read):
    ((text,),) = read("sft", [{"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}])
    assert text.startswith("<|open|>system\ns") and "[b<|shut|>\n]" in text and text.endswith("[d<|shut|>\n]")
    messages = chat("a", "b", "c", "d")
    messages[1]["weight"] = 0
    assert read("sft", [{"messages": messages}])[0][0].count("[") == 1


def test_a_spreadsheet_gives_the_rows_of_jsonl(read, tmp_path):
    rows = [{"prompt": "a ", "chosen": " b", "rejected": "007"}, {"prompt": chat("Hi"), "chosen": "é", "rejected": "x"}]
    with (tmp_path / "pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
        csv.writer(file, delimiter=";").writerows([["Prompt", "Chosen", "Rejected"], *cells])
    assert read("dpo", tmp_path / "pairs.csv") == read("dpo", write_jsonl(tmp_path / "pairs.jsonl", rows))


def test_named_columns(read):
    assert read(
        "sft", [{"q": "a", "r": "b", "messages": chat("c", "d")}], prompt_column="q", completion_column="r"
    ) == [["a[b<eos>]"]]
    assert read("dpo", [{"prompt": "a", "x": "b", "y": "c"}], chosen_column="y", rejected_column="x") == [
        ["a[c<eos>]", "a[b<eos>]"]
    ]


def test_rows_that_teach_nothing_are_counted_and_named(read, tmp_path, usage_warnings):
    good = {"prompt": "a", "chosen": "b", "rejected": "c"}
    same = {"chosen": chat("a", "b"), "rejected": chat("a", "b")}
    file = write_jsonl(
        tmp_path / "f.jsonl",
        [good, good | {"rejected": "b "}, same, good | {"chosen": None}, good | {"chosen": "b" * 30}],
    )
    assert len(read("dpo", file, max_tokens=20)) == 1
    assert usage_warnings() == [
        f"2 of 5 training rows have equal sides, and are left out: {file}, line 2; {file}, line 3.",
        f"1 of 5 training rows have nothing to train on, and are left out: {file}, line 4.",
        f"1 of 5 training rows are over the limit of 20 tokens, and are left out: {file}, line 5.",
    ]


def test_an_overlong_row_is_found_far_into_a_file_and_a_cut_one_gets_no_end(read, monkeypatch, usage_warnings):
    monkeypatch.setattr(screening, "MEASURED_EXACTLY", 1)
    rows = [
        {"prompt": prompt, "completion": text}
        for prompt, text in (("a", "b"), ("a", "b"), ("a", "b" * 30), ("a" * 30, "b"))
    ]
    assert len(read("sft", rows, max_tokens=20)) == 2
    assert read("sft", rows, max_tokens=20, overlong_rows="cut")[2:] == [[f"a[{'b' * 19}]"]]
    assert any("nothing to train on within 20 tokens" in warning for warning in usage_warnings())


@pytest.mark.parametrize(
    ("task", "row", "options", "message"),
    [
        ("sft", {"prompt": "a", "reply": "b"}, {}, "no column 'completion' or 'messages', only 'prompt', 'reply'"),
        ("dpo", {"prompt": "a", "chosen": "b"}, {}, "no column 'rejected'.*data.rejected_column"),
        ("sft", {"messages": [{"text": "a"}]}, {}, "a list of messages"),
        ("sft", {"messages": chat("a")}, {}, "No training row is left. 1 of 1 training rows have nothing to train on"),
        ("sft", {"messages": chat("a", " ")}, {}, "nothing to train on"),
        ("reward", {"chosen": "a", "rejected": "b", "margin": "wide"}, {}, "margin must be a number"),
        ("sft", {"text": "a" * 9}, {"max_tokens": 5, "overlong_rows": "refuse"}, "over the limit of 5 tokens"),
        ("sft", {"text": "a " * 2**20}, {}, "over the limit of 512 tokens"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_rows(read, task, row, options, message):
    with pytest.raises(UsageError, match=message):
        read(task, [row], **options)


def test_a_column_that_the_module_requires_is_named_where_it_lacks():
    layouts = Layouts(of_pairs=False, row_columns={"label": None})
    with pytest.raises(UsageError, match=r"row 2.* has no number in the column label"):
        list(layouts.read([[{"text": "a", "label": True}, {"text": "b", "label": ""}]], ["train"]))


def test_such_a_column_is_found_however_it_is_spelt():
    layouts = Layouts(of_pairs=False, row_columns={"Sample-Weight": 1.0})
    records = layouts.read([[{"text": "a", "Sample-Weight": 0.25}], [{"text": "a", "sample_weight": 0.25}]], ["train"])
    assert [record.columns["numbers"] for record in records] == [{"Sample-Weight": 0.25}] * 2


def test_an_epoch_has_every_row_once(train):
    seen = []
    run = train("sft", data={"batch_size": 3}, max_steps=-1)
    for _ in range(3):
        seen += [row.origin for row in run.data.train_batches.current().prompts]
        run.data.train_batches.advance()
    assert run.trainer.global_step == 3 and len(seen) == len(set(seen)) == 8


def turns(template, messages, special=("<|open|>", "<|shut|>")):
    tokenizer = byte_tokenizer(template, special)
    return marked(tokenizer, TurnEncoder(PromptEncoder(tokenizer)).sequences(Prompt(messages[:1]), messages[1:]))


def test_every_turn_of_the_assistant_is_trained_and_no_other():
    expected = "<|open|>user\na<|shut|>\n<|open|>assistant\n[a<|shut|>\n]"
    assert turns(CHATML, chat("a", "a", "a", "a")) == [2 * expected]
    assert turns(CHATML + "{% if not add_generation_prompt %}<eos>{% endif %}", chat("a", "a", "a", "a")) == [
        2 * expected
    ]


def test_a_template_with_no_closing_token_gets_eos_after_each_turn():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' * add_generation_prompt }}"
    )
    assert turns(template, chat("a", "b", "c", "d")) == [
        "user: a\nassistant: b\nuser: c\nassistant:[ d<eos>]",
        "user: a\nassistant:[ b<eos>]",
    ]


def test_reasoning_is_trained_where_it_was_written_though_the_template_drops_it():
    loop = "{% for m in messages %}{{ m.role[0] }}:{{ SAID }}<|shut|>{% endfor %}"
    from_earlier = (
        loop.replace("SAID", "m.content if loop.last else m.content.split('</think>')[-1]")
        + "{{ 'a:' * add_generation_prompt }}"
    )
    from_all = loop.replace("SAID", "m.content.split('</think>')[-1]") + "{{ 'a:<think>' * add_generation_prompt }}"
    messages = chat("q", "<think>x</think>b", "r", "<think>y</think>d")
    assert turns(from_earlier, messages) == [
        "u:q<|shut|>a:b<|shut|>u:r<|shut|>a:[<think>y</think>d<|shut|>]",
        "u:q<|shut|>a:[<think>x</think>b<|shut|>]",
    ]
    assert turns(from_all, messages[:2]) == ["u:q<|shut|>a:<think>[x</think>b<|shut|>]"]


def test_a_model_with_no_template_is_told_how_to_get_one_and_keeps_it(train, read, chatty, tmp_path):
    (tmp_path / "mine.jinja").write_text(CHATML)
    base = train("sft", chatty, max_steps=1).folder / "policy"
    (base / "chat_template.jinja").unlink()
    rows = [{"messages": chat("Hi", "Yes")}]
    with pytest.raises(UsageError, match=r"no chat template.*data\.chat_template"):
        read("sft", rows, base)

    assert read("sft", rows, base, chat_template=chatty) == read("sft", rows)
    run = train("sft", base, data={"train_files": rows, "chat_template": str(tmp_path / "mine.jinja")})
    assert AutoTokenizer.from_pretrained(run.folder / "policy").chat_template == CHATML


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("a", "old", "b"), "completion": "new"},
        {"prompt": "\n\nHuman: a\n\nAssistant: old\n\nHuman: b\n\nAssistant:", "completion": " new"},
    ],
)
def test_no_turn_of_a_named_prompt_is_trained(read, row):
    ((text,),) = read("sft", [row])
    assert "old" in text and text.count("[") == 1 and text.endswith("[new<|shut|>\n]")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": json.dumps(chat("Hi", "Yes"))},
        {"instruction": "Hi", "input": float("nan"), "output": "Yes", "history": "[]"},
        {"instruction": "Hi", "output": "Yes", "prompt": "### Instruction: Hi ### Response: Yes"},
    ],
)
def test_rows_as_tables_store_them(read, row):
    assert read("sft", [row]) == [[f"{ASKED}[Yes<|shut|>\n]"]]


def test_nothing_that_a_row_says_is_dropped(read):
    ((text,),) = read("sft", [{"system": "s", "prompt": "a", "completion": "b"}])
    assert text.startswith("<|open|>system\ns")
    assert read("sft", [{"system": "s", "instruction": "a", "context": "c", "response": "b"}], chat=False) == [
        ["s\n\na\n\nc[\n\nb<eos>]"]
    ]
    assert "[b<|shut|>" in read("sft", [{"instruction": "c", "output": "d", "history": chat("a", "b")}])[0][0]
    assert read("sft", [{"chosen": "\n\nHuman: Hi\n\nAssistant: a\n\nAssistant: b"}]) == [
        [f"{ASKED}[a\n\nb<|shut|>\n]"]
    ]
    with pytest.raises(UsageError, match="cannot be made a chat"):
        read("dpo", [{"chosen": "a b", "rejected": "a c"}], chat=True)


def test_rows_that_the_template_refuses_or_would_blank_are_counted(read, tmp_path, usage_warnings):
    (tmp_path / "strict.jinja").write_text("{{ raise_exception('Roles!') if messages[0].role != 'user' }}" + CHATML)
    calling = [{"from": "human", "value": "a"}, {"from": "function_call", "value": '{"name": "f", "arguments": {}}'}]
    rows = [{"messages": chat("a", "b")}, {"conversations": calling}, {"messages": chat("", "a", "b", "c")[1:]}]
    assert len(read("sft", rows, chat_template=str(tmp_path / "strict.jinja"))) == 1
    (warning,) = usage_warnings()
    assert (
        warning.startswith("2 of 3 training rows are refused") and "does not show the assistant's tool calls" in warning
    )


def test_a_pair_whose_difference_would_be_lost_is_counted(read, tmp_path):
    (tmp_path / "rewrites.jinja").write_text(CHATML.replace("{{ m.content }}", "{{ '~' * loop.last }}{{ m.content }}"))
    row = {"chosen": chat("q", "good", "r", "bye"), "rejected": chat("q", "bad", "r", "bye")}
    with pytest.raises(UsageError, match="rewrites earlier turns"):
        read("dpo", [row], chat_template=str(tmp_path / "rewrites.jinja"))
    with pytest.raises(UsageError, match="equal sides within 9 tokens"):
        read("reward", [{"prompt": "a" * 20, "chosen": "b", "rejected": "c"}], max_tokens=9, overlong_rows="cut")


def test_of_two_closing_tokens_the_one_that_the_model_stops_at_ends_a_turn():
    tokenizer = byte_tokenizer(CHATML.replace("<|shut|>", "<|part|><|shut|>"), ("<|open|>", "<|part|>", "<|shut|>"))
    stop = tokenizer.convert_tokens_to_ids("<|shut|>")
    assert TurnEncoder(PromptEncoder(tokenizer), frozenset({stop})).end_of_turn == stop
