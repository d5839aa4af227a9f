import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lit_rlhf.cli import main
from lit_rlhf.events import Event
from lit_rlhf.history import responses as responses_module
from lit_rlhf.history.responses import select_responses
from lit_rlhf.history.run import Run
from lit_rlhf.history.status import Status
from lit_rlhf.report.differences import differences
from tests.report.made_up import history, rollback, write_run


def scored_by_step(step):
    return [(f"prompt {row}", f"response {step}.{row}", (step % 7) * 10 + row) for row in range(5)]


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return (Path(runs[0]) / "report.html").read_text()


def charts_of(page):
    charts = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    return {chart["title"]: chart for chart in charts}


def test_a_long_run_stays_small_and_keeps_a_single_spike_and_its_rollback(tmp_path):
    rows = history(iterations=10_000)
    rows[7_776][1]["kl/step"] = 0.75
    events = [Event(step, "GradientGuard", "skip", "a spike " * 20) for step in range(1, 10_001)]
    events.insert(7_777, rollback(7_777, to=7_700))
    page = report(write_run(tmp_path, rows, events))

    readings, means, marks = (chart := charts_of(page)["KL of one step"])["traces"]
    assert len(page.encode()) < 7e6 and "Alarms were looked for in" in page
    assert dict(zip(readings["x"], readings["y"], strict=True))[7_777] == 0.75 and 7_777 in marks["x"]
    assert means["customdata"][0] == [1, 50] and chart["caption"].endswith("of each 5. Strong: means of 50.")
    assert [(shape["x0"], shape["x1"]) for shape in chart["layout"]["shapes"]] == [(7_700, 7_777)]


def test_what_is_absent_has_no_chart_no_key_and_no_caption(tmp_path):
    rows = [(step, {"train/loss": 3 - step / 9, "train/grad_norm": math.nan, "kl/ref": 0}) for step in range(1, 10)]
    alone = charts_of(report(run := write_run(tmp_path / "a", rows)))
    overlaid = charts_of(report(run, write_run(tmp_path / "b", history())))

    assert list(alone) == ["Loss", "KL to the reference"]
    assert (alone["Loss"]["caption"], [key["name"] for key in alone["Loss"]["keys"]]) == ("", ["training"])
    assert overlaid["Loss"]["caption"] == "b logged none."
    assert [key["name"] for key in overlaid["Score"]["keys"]] == ["training"]


def test_a_tool_that_nobody_called_is_drawn_at_zero(tmp_path):
    rows = history({"tools/calls": 2, "tools/search_calls": 2}, 3)
    del rows[1][1]["tools/search_calls"]
    assert charts_of(report(write_run(tmp_path, rows)))["Calls of each tool"]["traces"][0]["y"] == [2, 0, 2]


def test_a_reading_that_is_not_finite_breaks_its_line_and_is_marked(tmp_path):
    rows = history(iterations=9)
    rows[4][1]["actor/entropy"] = math.inf
    line, marks = charts_of(report(write_run(tmp_path, rows)))["Entropy"]["traces"]
    assert line["y"][4] is None and (marks["x"], marks["text"]) == ([5], ["actor/entropy is inf."])


def test_responses_are_the_best_the_worst_and_the_same_prompts_first_and_last(tmp_path, monkeypatch):
    run = write_run(tmp_path, history(iterations=20), responses=scored_by_step)
    chosen = select_responses(run)

    assert [response.text for response in chosen.best[:3]] == ["response 20.4", "response 13.4", "response 6.4"]
    assert chosen.worst[0].score == 0
    assert [r.prompt for r in chosen.first] == [r.prompt for r in chosen.last]

    monkeypatch.setattr(responses_module, "SEARCHED_BYTES", 2000)
    thinned = select_responses(run)
    assert (thinned.first, thinned.last) == (chosen.first, chosen.last)
    assert f"in one iteration of {thinned.stride}." in report(run)


def test_no_response_is_shown_twice_as_best_or_as_both_best_and_worst(tmp_path):
    group = [("p", "yes", 1), ("q", "yes ", 1), ("p", "so so", 0.5), ("p", "no", 0)]
    chosen = select_responses(run := write_run(tmp_path, history(iterations=9), [rollback(9, to=7)], lambda _: group))

    assert [(each.text, each.copies) for each in chosen.best] == [("yes", 18), ("so so", 9)]
    assert [each.text for each in chosen.worst] == ["no"]
    assert report(run).count("from weights that were undone") == len(chosen.last + chosen.best + chosen.worst)


def test_an_older_runs_parts_say_that_they_lack_their_weights(tmp_path):
    row = {"step": 1, "prompt": "p", "response": "r", "score": 0.5, "judge": None, "format": 1}
    (write_run(tmp_path, history(iterations=1)) / "rollouts/step_000001.jsonl").write_text(json.dumps(row))
    assert re.search(r"judge no value.*format 1\.00.*before their weights", report(tmp_path), re.DOTALL)


def test_a_run_is_read_in_the_middle_of_a_write_and_a_dead_one_is_told_from_a_live_one(tmp_path):
    run = write_run(tmp_path, history(iterations=12), [rollback(3, to=0)], scored_by_step)
    for name, half in [("metrics.csv", "13,1e"), ("events.jsonl", '{"st'), ("rollouts/step_000012.jsonl", '{"st')]:
        with (run / name).open("a") as file:
            file.write(half)

    Status("running", planned=30).write(run)
    assert "Still going after 12 of 30 iterations" in report(run)
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        Status("running", planned=30, pid=ended.pid).write(run)
    assert "Killed after 12 of 30 iterations" in (page := report(run))
    assert f"--trainer.default_root_dir {run} --ckpt_path last" in page and "as it has no checkpoint" in page


@pytest.mark.parametrize("metrics", ["", "step\n", "step,val/score\n0,nan\n", "step,reward/score,kl/ref\n1,inf,nan\n"])
def test_a_run_with_nothing_to_show_yet_has_a_report(tmp_path, metrics):
    (tmp_path / "metrics.csv").write_text(metrics)
    assert re.search("Too early to tell|Diverged", report(tmp_path))


def test_one_reading_is_no_change_and_an_empty_response_is_called_so(tmp_path):
    rows = [(0, {"val/score": 0.25}), *history(iterations=3)]
    page = report(write_run(tmp_path, rows, responses=lambda _: [("prompt", " ", 0)]))
    assert "<dt>training score" in page and "<dt>validation score" not in page and " · empty" in page


def test_runs_overlay_under_names_that_tell_them_apart_and_no_key_is_shown(tmp_path):
    config = "model:\n  actor_lr: {}\n  policy: gpt2\njudge:\n  api_key: sk-123\n  url: http://me:sk-123@localhost\n"
    runs = [write_run(tmp_path / f"lr{rate}/run", history(), config=config.format(rate)) for rate in (1, 2)]
    page = report(*runs)

    assert [trace["name"] for trace in charts_of(page)["Entropy"]["traces"]] == ["lr1/run", "lr2/run"]
    assert "<code>model.actor_lr</code>" in page and "<code>model.policy</code>" not in page
    assert "sk-123" not in page


def test_only_the_option_that_differs_is_shown_however_deep_it_lies():
    def config(tolerance, limits, **more):
        drops = [{"metric": "val/score", "tolerance": 0.15}, {"metric": "reward/score", "tolerance": tolerance}]
        when = ["a > 1", "b > 1", *({"class_path": "x.Drop", "init_args": each} for each in drops), *limits]
        callbacks = [{"class_path": "x.Rollback", "init_args": {"when": when}}, *more.pop("callbacks", [])]
        return yaml.safe_dump({"trainer": {"callbacks": callbacks}, "model": more})

    warn = {"class_path": "x.Warn", "init_args": {"when": "c > 1"}}
    configs = [config(0.25, [], betas=[0.9, 0.9]), config(0.3, ["c > 2"], betas=[0.9, 1], beta=2, callbacks=[warn]), ""]
    assert differences([Run(Path(), [], config=each) for each in configs]) == {
        "model.betas": ["0.9, 0.9", "0.9, 1", "no config"],
        "model.beta": ["–", "2", "no config"],
        "trainer.callbacks": ["Rollback", "Rollback, Warn", "no config"],
        "trainer.callbacks.Rollback.when": ["… 4 in common", "c > 2, … 4 in common", "no config"],
        "trainer.callbacks.Rollback.when.Drop(reward/score).tolerance": ["0.25", "0.3", "no config"],
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("nowhere", "Cannot read nowhere"),
        ("run --output run/metrics.csv", "would overwrite run/metrics.csv"),
        ("run --output run/metrics.csv/page.html", "Cannot write"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(write_run(tmp_path / "run", history()).parent)
    assert main(["report", *arguments.split()]) == 2
    assert cause in (err := capsys.readouterr().err) and err.count("\n") == 1


def test_the_command_prints_the_pages_path_and_imports_neither_torch_nor_lightning(tmp_path):
    code = "import sys; from lit_rlhf.cli import main; main(sys.argv[1:]); "
    code += "sys.exit(bool({'torch', 'lightning'} & sys.modules.keys()))"
    arguments = ["report", write_run(tmp_path / "run", history()), "--output", tmp_path / "new/page.html"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True)
    assert Path(done.stdout.strip()).stat().st_size > 1e6 and "Healthy" in done.stderr
