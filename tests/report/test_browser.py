"""The page as a user meets it, in Chromium."""

import json
import os
import shutil

import pytest

from lit_rlhf.callbacks import LRBackoff, Rollback
from lit_rlhf.cli import main
from lit_rlhf.events import Event
from lit_rlhf.rewards import FunctionReward
from tests.report.made_up import HACKED, history, line, rollback, write_run
from tests.tiny import CrashAt, CrashError, read_jsonl, share_of_a, variety, write_jsonl

pytestmark = pytest.mark.slow

MARKUP = "</script><script>window.ran = 1</script><img src='//127.0.0.1:9/x' onerror='window.ran = 1'>{{ 7 * 7 }}"
QUIET_CHROMIUM = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
PLACE = """(chart, [x, y, axis]) => {
    const [box, xs, ys] = [chart.getBoundingClientRect(), chart._fullLayout.xaxis, chart._fullLayout[axis]];
    return [box.left + xs._offset + xs.d2p(x), box.top + ys._offset + (y === null ? ys._length / 2 : ys.d2p(y))];
}"""


class Page:
    """A report that is open. It notes every request, error and message."""

    def __init__(self, browser, path):
        self.tab, self.path, self.requests, self.problems = browser.new_page(), path, [], []
        self.tab.set_default_timeout(120_000)
        self.tab.on("request", lambda request: self.requests.append(request.url))
        self.tab.on("pageerror", lambda error: self.problems.append(error))
        self.tab.on("console", lambda message: self.problems.append(message.text))  # as a refused fetch would be
        self.tab.goto(path.as_uri())
        self.wait()

    def wait(self):
        self.tab.wait_for_selector("body[data-drawn]")

    def text(self, selector):
        return [" ".join(each.split()) for each in self.tab.locator(selector).all_inner_texts()]

    def figure(self, title):
        return self.tab.locator("figure").filter(has=self.tab.get_by_role("heading", name=title)).first

    def range(self, title, axis="yaxis"):
        return self.figure(title).locator(".chart").evaluate(f"chart => chart._fullLayout.{axis}.range")

    def place(self, title, x, y=None, axis="yaxis"):
        chart = self.figure(title).locator(".chart")
        chart.evaluate("chart => chart.scrollIntoView({block: 'center'}) || new Promise(requestAnimationFrame)")
        return chart.evaluate(PLACE, [x, y, axis])

    def tip(self, title, x, y, axis="yaxis"):
        self.tab.mouse.move(0, 0)
        self.tab.wait_for_selector("#tip", state="hidden")
        self.tab.mouse.move(*self.place(title, x, y, axis))
        return " ".join(self.tab.wait_for_selector("#tip").inner_text().split())

    def zoom(self, title, start, end):
        self.tab.mouse.move(*self.place(title, start))
        self.tab.mouse.down()
        self.tab.mouse.move(*self.place(title, end), steps=3)
        self.tab.mouse.up()
        self.tab.wait_for_selector("#reset")
        self.wait()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("LIT_RLHF_REQUIRE_TOOLS") else pytest.skip)("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET_CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page that a real run wrote, or else a new one. None may fetch anything, fail, or run a user's text."""
    pages = []

    def show(*runs):
        if not (path := runs[0] / "report.html").exists():
            path = tmp_path / "page.html"
            assert main(["report", *map(str, runs), "--output", str(path)]) == 0
        pages.append(page := Page(browser, path))
        drawn = "charts => charts.map(chart => chart.querySelectorAll('.js-line, .point').length)"
        assert min(page.tab.locator(".chart").evaluate_all(drawn)) >= 1
        return page

    yield show
    for page in pages:
        assert page.requests == [page.path.as_uri()] and page.problems == []
        assert page.tab.evaluate("window.ran") is None and page.tab.locator("main img, main script").count() == 0
        page.tab.close()


def only(rows, *names):
    """Each chart takes its time to draw."""
    return [(step, {name: row[name] for name in names if name in row}) for step, row in rows]


def test_a_real_run_with_several_rewards_and_a_rollback(fit, show):
    rewards = [share_of_a, FunctionReward(variety, weight=0.25), FunctionReward(lambda response: None, name=MARKUP)]
    callbacks = [LRBackoff("kl/step > 0.1", 0.11), Rollback("kl/step > 0.1", lr_factor=0.7)]
    model = {"algorithm": "grpo", "actor_lr": 0.03}
    run = fit(model=model, data={"rewards": rewards}, callbacks=callbacks, max_steps=6)
    page = show(run.folder)
    rates, row = run.column("actor/lr"), read_jsonl(run.folder / "rollouts/step_000006.jsonl")[0]

    assert rates[1] / rates[0] == pytest.approx(0.077)
    for told in (page.text(".notes")[0], page.tip("Learning rate", 1, 0, "yaxis2")):
        assert "LRBackoff: kl/step" in told and "Rollback: kl/step" in told and "is 0.077 of its schedule" in told
    assert page.text(".notes li")[-1].startswith("policy/ holds the weights of iteration 6, the last")
    assert row["reward/weights"] == {"share_of_a": 1, "variety": 0.25, MARKUP: 1}
    assert all(f"× 0.25 · {MARKUP} no value" in parts for parts in page.text(".parts"))
    assert page.figure("Rewards").locator("figcaption button").all_inner_texts() == ["share_of_a", "variety"]
    assert len(set(best := page.text(".best .response"))) == len(best) == 4


def test_a_real_run_that_was_stopped(fit, show):
    run = fit(model={"actor_lr": 2e-3}, callbacks=[Rollback("kl/ref > 0.4", retries=0, calm=2)], max_steps=40)
    page, stop = show(run.folder), run.events[-1]

    assert f"Ended by Rollback after {stop['step']} of 40 iterations" in page.text("header")[0]
    delivered = f"iteration {stop['restored_step']}, which were put back at iteration {stop['step']}."
    assert page.text(".final-weights") == [f"policy/ holds the weights of {delivered}"]
    assert all("from weights that were undone" in about for about in page.text(".last .about"))


async def with_a_slow_tool(episode):
    await episode.generate(max_new_tokens=2)
    note = {"name": "look_up", "arguments": "{}", "seconds": 30, "error": "timeout"}
    episode.add_messages([{"role": "tool", "content": "k"}], [note])


def test_a_real_run_with_a_tool_that_crashed_after_it_had_finished_once(fit, show, tmp_path):
    data = {"rollout_function": with_a_slow_tool}
    options = {"folder": tmp_path / "run", "model": {"actor_lr": 5e-4}, "data": data, "checkpoint_every": 2}
    fit(**options, max_steps=2)
    with pytest.raises(CrashError):
        fit(**options, max_steps=9, callbacks=[CrashAt(6)], ckpt_path="last")
    page = show(options["folder"])

    assert page.text(".ending")[0].startswith("The run crashed: CrashError")
    assert (
        page.text(".ending code")[-1] == f"checkpoints/{(options['folder'] / 'last_checkpoint.txt').read_text()[:-1]}"
    )
    assert page.text(".final-weights") == ["policy/ holds the weights of iteration 2, from before the run was resumed."]
    assert page.range("Learning rate") == pytest.approx([0, 5e-4], abs=5e-5)
    assert page.tip("Learning rate", 3, 5e-4) == "iteration 3 actor/lr: 0.0005"
    assert page.text(".tools td") == ["look_up", "20", "20 timeout", "30 s", "30 s"]
    assert page.text(".first .turn")[1].startswith("tool look_up · timeout · 30 s")


def test_a_long_published_run_that_collapsed(shared, show):
    page = show(shared / "runs/public/collapsed-01.csv")

    assert page.text("dd") == ["0.306 → 0.0570 mean of 281–300 → mean of 301–320", "386 → 148 at 300 → at 301"]
    assert "from iteration 301" in page.text(".diagnosis h2")[0]


@pytest.mark.parametrize("iterations", [2_000, 5_000])
def test_a_spike_is_found_at_its_step_and_the_axes_follow_a_zoom_and_one_reset(show, tmp_path, iterations):
    rows = only(history({"kl/step": line(0.1, 0.2)}, iterations), "kl/step", "actor/entropy")
    rows[1_000][1]["kl/step"] = 1.671
    page = show(write_run(tmp_path / "run", rows))
    whole = {
        (title, axis): page.range(title, axis) for title in ("KL of one", "Entropy") for axis in ("xaxis", "yaxis")
    }

    assert page.tip("KL of one", 1_001, 1.671) == "iteration 1,001 kl/step: 1.671"
    size = iterations // 200
    peak = (sum(row["kl/step"] for _, row in rows[1_000 : 1_000 + size])) / size
    assert page.tip("KL of one", 1_000.5 + size / 2, peak).startswith(f"mean of iterations 1,001–{1_000 + size:,}")

    page.zoom("Entropy", 1_300, 1_900)
    assert page.range("KL of one", "xaxis") == page.range("Entropy", "xaxis") == pytest.approx([1_300, 1_900], abs=30)
    assert page.range("KL of one") == pytest.approx(
        [0.1 + step / iterations / 10 for step in (1_300, 1_900)], abs=0.003
    )
    if iterations == 2_000:
        page.tab.mouse.dblclick(*page.place("KL of one", 1_500), delay=20)
    else:
        page.tab.click("#reset")
    page.tab.wait_for_selector("#reset", state="hidden")
    page.wait()
    assert {where: page.range(*where) for where in whole} == whole


def test_an_overlay_names_its_runs_everywhere_and_markup_is_text(show, tmp_path):
    chat = [{"role": "user", "content": MARKUP}]
    events = [Event(3, "<b>Mine</b>", "warn", MARKUP), rollback(20, to=10)]
    config = f"model:\n  policy: {json.dumps(MARKUP)}\n"
    run = write_run(tmp_path / "<i>run", history(), events, lambda _: [(chat, f"{MARKUP}\x1b[2J\ud800", 1)], config)
    page = show(
        run, write_run(tmp_path / "other", history(HACKED), [rollback(3, to=2)], config="model: {policy: gpt2}")
    )

    assert page.text(".verdict") == ["Healthy after a rollback", "Reward hacking"]
    assert page.text(".best .response") == [f"{MARKUP}\\x1b[2J\\ud800"]
    assert page.text(".best .prompt") == [f"user: {MARKUP}"]
    assert page.tip("Score", 3, 0, "yaxis2").startswith("<i>run, iteration 3 <b>Mine</b>: </script>")
    assert page.tip("Score", 3, 1, "yaxis2").startswith("other, iteration 3 Rollback")

    page.place("Where the time went", 0)
    key = page.tab.locator(".heading button", has_text="other")
    assert 0 <= key.bounding_box()["y"] < 60
    key.click()
    page.wait()
    assert page.range("KL to the reference")[1] < 0.5


def test_an_episode_is_shown_turn_by_turn_with_its_tools(show, tmp_path):
    curves = {"response/turns": 3, "tools/calls": 2, "tools/error_fraction": 0.5, f"tools/{MARKUP}_calls": 1}
    run = write_run(tmp_path / "run", only(history(curves, 3), "reward/score", *curves))
    call = {"role": "tool", "name": MARKUP, "arguments": '{"sum": "6*7"}', "text": "42", "tokens": 3, "error": None}
    transcript = [
        {"role": "assistant", "text": "Let me see.", "tokens": 9},
        call | {"seconds": 0.25},
        call | {"text": "Too slow.", "seconds": 30, "error": "timeout"},
        {"role": "tool", "name": "", "error": "malformed"},
    ]
    long = [call] * 50 + [call | {"error": "exception"}] + [call] * 50
    row = {"step": 1, "prompt": "p", "response": "short", "score": 1, "transcript": transcript}
    write_jsonl(run / "rollouts/step_000001.jsonl", [row, row | {"response": "long", "score": 0, "transcript": long}])
    page = show(run)

    assert page.text(".best .turn") == [
        "assistant · 9 tokens Let me see.",
        f'tool {call["name"][:40]} […] {call["name"][-40:]} · 0.25 s · 3 tokens {{"sum": "6*7"}} 42',
        f'tool {call["name"][:40]} […] {call["name"][-40:]} · timeout · 30 s · 3 tokens {{"sum": "6*7"}} Too slow.',
        "tool · malformed · empty",
    ]
    assert len(page.text(".worst .turn")) == 25 and len(page.text(".worst .turn.failed")) == 1
    assert page.text(".tools td")[1:] == [
        *("103", "1 timeout, 1 exception", "15 s", "30 s"),
        *("(malformed calls)", "1", "1 malformed", "–", "–"),
    ]
    assert page.text("figcaption button") == ["training", "turns", "tool calls", "any error", MARKUP]
    assert page.tip("Calls of each tool", 2, 1) == f"iteration 2 {MARKUP}: 1"
