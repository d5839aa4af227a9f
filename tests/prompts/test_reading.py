import csv
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from lit_rlhf import UsageError
from lit_rlhf.prompts import delimited, json_rows, tables, text
from lit_rlhf.prompts.columns import Columns
from lit_rlhf.prompts.files import VALIDATION_SPLITS, as_sources, read_rows
from tests.tiny import write_jsonl

MESSAGES = [{"role": "user", "content": "2 + 2?"}]
VERL_ROW = {"data_source": "openai/gsm8k", "prompt": MESSAGES, "reward_model": {"style": "rule", "ground_truth": "4"}}
ROWS = [{"prompt": "Café, or tea?", "ground_truth": "007"}, {"prompt": 'Say "a"\nhalf', "ground_truth": "1/2"}]
CSV = 'prompt,ground_truth\n"Café, or tea?",007\n"Say ""a""\nhalf",1/2\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(*sources, **columns):
    return [(record.content, record.ground_truth) for record in Columns(**columns).read(sources)]


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def test_verl_rows_read_alike_from_jsonl_parquet_and_a_csv_that_pandas_wrote(tmp_path):
    table = pyarrow.Table.from_pylist([VERL_ROW] * 3).replace_schema_metadata({"huggingface": "{unknown"})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    table.to_pandas().to_csv(tmp_path / "a.csv")
    write_jsonl(tmp_path / "a.jsonl", [VERL_ROW] * 3)

    found = [record[:3] for record in Columns().read([tmp_path / "a.*"])]

    assert found == [(MESSAGES, "4", {"data_source": "openai/gsm8k", "reward_model": VERL_ROW["reward_model"]})] * 9


@pytest.mark.parametrize(
    ("row", "columns", "truth"),
    [
        ({"question": "q", "answer": "2 + 2 = 4\n#### 4"}, {}, "4"),
        ({"Problem": "q", "Answer": 0}, {}, 0),
        ({"prompt": "q", "ground_truth": "007"}, {}, "007"),
        ({"prompt": "q", "ground_truth": float("nan")}, {}, None),
        ({"prompt": "q"}, {}, None),
        ({"prompt": "no", "Task": "q", "key": 3}, {"prompt": "task", "ground_truth": "key"}, 3),
        ({"a": {"task": "q", "key": [3]}}, {"prompt": "a.task", "ground_truth": "a.key"}, [3]),
    ],
)
def test_layouts(tmp_path, row, columns, truth):
    assert read(write_jsonl(tmp_path / "a.jsonl", [row]), **columns) == [("q", truth)]


def test_messages_lose_null_fields_and_parts_of_text_are_joined():
    parts = [{"type": "text", "text": "2 + "}, {"type": "text", "text": "2?"}]
    assert read([{"messages": [{"role": "user", "content": parts, "tool_calls": None}]}]) == [(MESSAGES, None)]


SAVED_OTHERWISE = {
    "clean.csv": CSV,
    "mark.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r").replace("é", "e\u0301"),
    "utf16.csv": CSV.encode("utf-16"),
    "unmarked.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.encode("cp1252"),
    "semicolons.csv": 'sep=;\nPrompt;Ground Truth;\nCafé, or tea?;007;\n;;\n\n"Say ""a""\nhalf";1/2;\n',
    "titled.csv": "Question,\nExported: today, by me\n" + CSV.replace(",0", ", 0").replace("1/2", "1/2 "),
    "joined.csv": "```csv\n" + CSV.replace("007\n", "007\nprompt,ground_truth\n") + "```\n",
    "tabs.tsv": 'ground_truth\tprompt\n007\tCafé, or tea?\n1/2\t"Say ""a""\nhalf"\n',
    "mark.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "windows.jsonl": JSONL.encode("cp1252"),
    "pasted.jsonl": "```json\n// mine\n" + JSONL.replace("}\n", "},\n") + "```",
    "packed.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
}


@pytest.mark.filterwarnings("ignore:.*so the file is read as")
@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_a_file_as_people_save_it_reads_like_the_clean_one(saved, name):
    assert read(saved(name, SAVED_OTHERWISE[name])) == [(row["prompt"], row["ground_truth"]) for row in ROWS]


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1252", "Größe in €, naïve “café”?"),
        ("cp1251", "Сколько будет два плюс два? Ответь одним числом."),
        ("cp932", "りんごが三つあります。二つ食べたら、残りはいくつですか。"),
    ],
)
def test_a_windows_encoding_is_guessed_aloud_or_named(saved, encoding, prompt):
    file = saved("a.txt", f"plain\n\n{prompt}\n".encode(encoding))
    with pytest.warns(UserWarning, match=f"line 3 is not UTF-8, so the file is read as {encoding}"):
        assert read(file) == read(file, encoding=encoding) == [("plain", None), (prompt, None)]
    with pytest.raises(UsageError, match="is not ascii text"):
        read(file, encoding="ascii")


def test_a_no_break_space_may_be_all_that_is_not_utf8(saved):
    with pytest.warns(UserWarning, match="read as cp1252"):
        assert read(saved("a.txt", b"Pay 5\xa0euros\n")) == [("Pay 5\xa0euros", None)]


def test_a_parquet_cell_that_python_cannot_hold_is_named(tmp_path):
    table = pyarrow.table({"prompt": ["a"], "day": pyarrow.array([2**31 - 1], pyarrow.date32())})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(UsageError, match="not a readable parquet file"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize("answers", [["a\nb\tc"], ["def f():\n\treturn 1"], ['say "x"', "a;b"]])
def test_a_tsv_file_that_a_spreadsheet_quoted_keeps_its_cells(tmp_path, answers):
    rows = [("prompt", "answer"), *(("q", answer) for answer in answers)]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab").writerows(rows)
    assert read(tmp_path / "a.tsv") == rows[1:]


def test_any_table_of_rows_keeps_its_cells_as_typed(saved):
    file = saved("a.tsv", 'Response\tGround Truth\n"7" I think\t007\n\t1/2\n')
    assert list(read_rows(file)) == [
        (f"{file}, line 2", {"response": '"7" I think', "ground_truth": "007"}),
        (f"{file}, line 3", {"response": "", "ground_truth": "1/2"}),
    ]


@pytest.mark.parametrize(
    "prompts",
    [['"Hello"', "2 + 2 = "], ['"It began', 'and ended"'], ['Say "a", then "b"', '"c"'], ["  def f(x): ", ' "a", b']],
)
@pytest.mark.parametrize("kind", ["csv", "quoted.tsv", "bare.tsv"])
def test_the_same_rows_give_the_same_prompts_from_every_format(tmp_path, prompts, kind):
    rows = [("prompt", "answer"), *((prompt, "1") for prompt in prompts)]
    with (tmp_path / f"a.{kind}").open("w", newline="") as file:
        if kind == "bare.tsv":
            file.writelines("\t".join(row) + "\n" for row in rows)
        else:
            csv.writer(file, "excel" if kind == "csv" else "excel-tab").writerows(rows)
    assert read(tmp_path / f"a.{kind}") == rows[1:]


@pytest.mark.parametrize(
    ("table", "prompts"),
    [
        ('answer,prompt\n1,  a \n 1,"b\n c"\n1, d\n', ["  a ", "b\n c", " d"]),
        ('answer,prompt,"notes, mine"\n1, a,\n', [" a"]),
        ('answer,prompt\n1, "a, b"\n1, "c\nd"\n1, e\n', ["a, b", "c\nd", " e"]),
        ('answer, prompt\n1, a\n1, " b, c"\n', ["a", " b, c"]),
        ('"answer", "prompt"\n1, a\n', ["a"]),
        ("prompt | answer\n  a    | 1\n", ["a"]),
    ],
)
def test_a_prompts_spaces_are_layout_only_under_a_header_that_has_them_too(saved, table, prompts):
    assert read(saved("a.csv", table)) == [(prompt, "1") for prompt in prompts]
    assert read(saved("b.csv", table.replace("prompt", "Task")), prompt="Task") == [(each, "1") for each in prompts]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("block", [1, 2, 7, 50])
def test_json_is_read_and_its_faults_placed_wherever_a_block_ends(saved, monkeypatch, block, indent):
    monkeypatch.setattr(json_rows, "_BLOCK", block)
    rows = [{"prompt": "é\u2028😀" * number, "more": [True, None, -1.5e30]} for number in range(1, 20)]
    good = json.dumps(rows, indent=indent)
    bad = "nil".join(good.rsplit("null", 1))
    with pytest.raises(json.JSONDecodeError) as expected:
        json.loads(bad)

    assert [row for _, row in read_rows(saved("a.json", good))] == rows
    with pytest.raises(UsageError, match=f"line {expected.value.lineno}, column {expected.value.colno} is not"):
        read(saved("a.json", bad))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"promt": "b"}', "a.jsonl, line 2 has no column 'prompt'.*'promt'"),
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": }', "line 3, column 12 is not JSON"),
        ("a.jsonl", '{"prompt": "a"\n{"prompt": "b"}', "line 2, column 1 is not JSON.*begins on line 1"),
        ("a.jsonl", '{"prompt": "a", }', "column 1. is not JSON: it has a comma after the last item|trailing comma"),
        ("a.jsonl", '{"prompt": " "}', "line 1, column 'prompt' is empty"),
        ("a.jsonl", '{"prompt": [{"role": "user"}]}', "a role and a content"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1, column 'prompt' holds half of a character"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "4"}]}', "ends with the assistant's answer"),
        ("a.jsonl", '"a"', "not an object"),
        ("a.jsonl", b'{"prompt": "\xc3\xa9"}\n{"prompt": "\xe9"}', "line 2 is not UTF-8 text"),
        ("a.jsonl", "[" * 100_000, "line 1 is over the limit of 64 levels"),
        ("a.jsonl", '{"prompt": "a", "b": ' + "[" * 64 + "]" * 64 + "}\n", "over the limit of 64 levels"),
        ("a.jsonl", "\n", "holds no prompts"),
        ("a.json", '[{"prompt": "a"}, {"prompt": null}]', "line 1, row 2, column 'prompt' is empty"),
        ("a.json", '[\n{"prompt": "a"},\n', "ends on line 3 before its array does"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc, d,2\n', "line 4 has 3 cells, but the header on line 1 has 2"),
        ("a.csv", "prompt,answer\nb\n", "line 2 has 1 cells"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2 has a quote that does not close"),
        ("a.csv", "prompt,answer\na,1\n,2\n", "line 3, column 'prompt' is empty"),
        ("a.csv", "prompt,answer\na,1\nTotal,1\n", "line 3 looks like a row of totals"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns named 'prompt'"),
        ("a.csv", "task;key\na;b\n", "line 2 has no column 'prompt', only 'task', 'key'"),
        ("a.csv", "prompt\n[{'role': 'user'\n", "line 2, column 'prompt' begins like JSON"),
        ("a.csv", "prompt\n", "holds no prompts"),
        ("a.csv.gz", "prompt\n", "Cannot read"),
        ("a.parquet", "PAR1", "not a readable parquet file"),
        ("a.docx", "", "prompt files end in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_place(saved, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(saved(name, content))


@pytest.mark.parametrize("kind", ["jsonl", "csv", "txt", "parquet"])
def test_a_row_over_the_size_limit_is_refused(tmp_path, saved, monkeypatch, kind):
    for reader in (json_rows, delimited, text, tables):
        monkeypatch.setattr(reader, "MAX_ROW_SIZE", 100)
    rows = [{"prompt": "a"}, {"prompt": "a\n" * 60}]
    write_jsonl(tmp_path / "a.jsonl", rows)
    saved("a.csv", f'prompt\n"{rows[1]["prompt"]}"')
    saved("a.txt", "a\n" + "a" * 101)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")

    with pytest.raises(UsageError, match=r"(line|row) 2 is over the limit of 64 MiB"):
        read(tmp_path / f"a.{kind}")


def test_datasets_by_name_and_as_objects(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for offline in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setattr(datasets.config, offline, True)
    monkeypatch.chdir(tmp_path)
    train, test = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list([VERL_ROW])
    both, expected = datasets.DatasetDict(train=train, test=train.select([1])), read(ROWS)
    both.save_to_disk("saved")
    for split, rows in both.items():  # as a repository on the hub is laid out
        write_jsonl(tmp_path / f"owner/name/main/{split}.jsonl", rows)
    files = [{"split": split, "path": f"main/{split}.jsonl"} for split in both]
    card = {"configs": [{"config_name": "main", "data_files": files}]}
    (tmp_path / "owner/name/README.md").write_text(f"---\n{json.dumps(card)}\n---\n")

    for source in (train, both, train.to_iterable_dataset(), train.to_pandas(), "saved", "owner/name:main"):
        assert read(*as_sources(source)) == expected
    assert read(*as_sources([test, both])) == [(MESSAGES, "4"), *expected]
    assert read("saved:test") == read("owner/name:test") == read("owner/name:main:train[1:]") == expected[1:]
    assert [record.ground_truth for record in Columns().read(["owner/name"], VALIDATION_SPLITS)] == ["1/2"]
    with pytest.raises(UsageError, match="has no split 'dev', only 'train', 'test'"):
        read("saved:dev")
    with pytest.raises(UsageError, match=r"owner/name:main:dev is no file, and does not load .*Unknown split"):
        read("owner/name:main:dev")
    with pytest.raises(UsageError, match="owner/nam does not exist"):
        read("owner/nam")


def test_what_datasets_stores_as_json_is_decoded(tmp_path):
    import datasets

    if not hasattr(datasets, "Json"):
        pytest.skip("this release of datasets has no JSON columns")
    call = [{"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}, {"role": "tool", "content": "4"}]
    rows = [{"prompt": [*MESSAGES, *call], "reward_model": {"ground_truth": truth}} for truth in ("1/2", 4, None)]
    mixed = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    mixed.to_parquet(tmp_path / "a.parquet")

    assert read(mixed) == read(tmp_path / "a.parquet") == read(rows)


def test_a_data_frame_that_arrow_cannot_type_is_named():
    import pandas

    with pytest.raises(UsageError, match=r"the DataFrame .*column answer.*to_dict"):
        read(pandas.DataFrame({"prompt": ["a", "b"], "answer": [4, "1/2"]}))


def test_gsm8k_has_the_same_answers_in_both_layouts(shared):
    raw, verl = (read(shared / "data/gsm8k" / name) for name in ("test.jsonl", "verl_test.parquet"))
    assert [truth.replace(",", "") for _, truth in raw] == [truth for _, truth in verl]
