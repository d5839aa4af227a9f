import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lit_rlhf.cli import main
from lit_rlhf.events import Event
from lit_rlhf.history import responses as responses_module
from lit_rlhf.history.responses import select_responses
from lit_rlhf.history.status import Status
from tests.report.made_up import HACKED, history, rollback, write_run

MARKUP = "</script><script>window.ran = 1</script><img src='//127.0.0.1:9/x' onerror='window.ran = 1'>{{ 7 * 7 }}"
QUIET_CHROMIUM = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


def scored_by_step(step):
    return [(f"prompt {row}", f"response {step}.{row}", (step % 7) * 10 + row) for row in range(5)]


def report(*runs):
    assert main(["report", *map(str, runs)]) == 0
    return (Path(runs[0]) / "report.html").read_text()


def charts_of(page):
    charts = json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])
    return {chart["title"]: chart for chart in charts}


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("LIT_RLHF_REQUIRE_TOOLS") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)


def test_in_a_browser_the_charts_draw_nothing_is_fetched_and_markup_is_text(browser, tmp_path):
    chat = [{"role": "user", "content": MARKUP}]
    events = [Event(3, "<b>Mine</b>", "warn", MARKUP), rollback(20, to=10)]
    config = f"model:\n  policy: {json.dumps(MARKUP)}\n"
    run = write_run(tmp_path / "<i>run", history(), events, lambda _: [(chat, f"{MARKUP}\x1b[2J\ud800", 1)], config)
    report(run, write_run(tmp_path / "other", history(HACKED), config="model: {policy: gpt2}"))

    page, requests, problems = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))  # a refused fetch would be told here
    page.goto((run / "report.html").as_uri())
    page.wait_for_selector("body[data-drawn]")
    drawn = "charts => charts.map(chart => chart.querySelectorAll('.js-line, .point').length)"
    marks = page.locator(".chart").evaluate_all(drawn)
    mark = page.locator(".chart").first.locator(".point").first
    mark.scroll_into_view_if_needed()
    mark.hover(force=True)
    tip = page.wait_for_selector(".hoverlayer .legend").text_content()

    assert len(marks) == 12 and min(marks) >= 2
    assert requests == [(run / "report.html").as_uri()] and problems == []
    assert page.locator(".verdict").all_inner_texts() == ["Healthy after a rollback", "Reward hacking"]
    assert page.locator(".best .response").first.inner_text() == f"{MARKUP}\\x1b[2J\\ud800"
    assert page.locator(".best .prompt").first.inner_text() == f"user: {MARKUP}"
    assert "<b>Mine</b>" in tip and "<i>run" in tip
    assert page.evaluate("window.ran") is None and page.locator("main img, main script").count() == 0


def test_a_long_run_stays_small_and_keeps_a_single_spike_and_its_rollback(tmp_path):
    rows = history(iterations=10_000)
    rows[7_776][1]["kl/step"] = 0.75
    events = [Event(step, "GradientGuard", "skip", "a spike " * 20) for step in range(1, 10_001)]
    events.insert(7_777, rollback(7_777, to=7_700))
    page = report(write_run(tmp_path, rows, events))

    band, _, marks = (chart := charts_of(page)["KL of one step"])["traces"]
    assert len(page.encode()) < 7e6
    assert max(band["y"]) == 0.75 and 7_777 in marks["x"]
    assert [(shape["x0"], shape["x1"]) for shape in chart["layout"]["shapes"]] == [(7_700, 7_777)]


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
    assert f"--trainer.default_root_dir {run} --ckpt_path last" in page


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


def test_the_command_prints_the_pages_path_and_imports_no_torch(tmp_path):
    code = "import sys; from lit_rlhf.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    arguments = ["report", write_run(tmp_path / "run", history()), "--output", tmp_path / "new/page.html"]
    done = subprocess.run([sys.executable, "-c", code, *arguments], check=True, capture_output=True, text=True)
    assert Path(done.stdout.strip()).stat().st_size > 1e6 and "Healthy" in done.stderr
