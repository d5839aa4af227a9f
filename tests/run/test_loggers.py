"""Reads back what the real wandb client, offline, and TensorBoard wrote on a run that crashed and was resumed."""

import html
import json
import re
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from lightning.fabric.loggers import tensorboard as lightnings_tensorboard
from lightning.pytorch import Callback
from lightning.pytorch.loggers import TensorBoardLogger

from lit_rlhf.cli import main
from lit_rlhf.run import uploads
from tests.tiny import PROMPTS, ROOT, CrashError, read_jsonl, read_metrics, write_jsonl

pytestmark = pytest.mark.slow

PROMPT = "a <b>c</b> | *d* ![e](f)"
RUN_ID = "a1b2c3d4"
WARN = {"class_path": "Warn", "init_args": {"when": ["actor/entropy > 0"]}}
CRASH = ["--trainer.callbacks+=tests.tiny.CrashAt", "--trainer.callbacks.step=4"]


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny):
    """The working folder, with a config."""
    folder = tmp_path_factory.mktemp("project")
    data = {"train_files": write_jsonl(folder / "train.jsonl", [PROMPT] * 4), "val_files": PROMPTS}
    data |= {"prompts_per_iteration": 4, "max_new_tokens": 6}
    data["rewards"] = [{"class_path": "FunctionReward", "init_args": {"function": "tests.tiny.share_of_a"}}]
    trainer = {"max_steps": 4, "val_check_interval": 2, "callbacks": [WARN]}
    (folder / "tiny.yaml").write_text(yaml.safe_dump({"model": {"policy": tiny()}, "data": data, "trainer": trainer}))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        for kind in ("CACHE", "CONFIG", "DATA"):
            patch.setenv(f"WANDB_{kind}_DIR", str(tmp_path_factory.mktemp("wandb")))
        yield folder
        if "wandb" in sys.modules:
            sys.modules["wandb"].teardown()


@pytest.fixture(scope="module")
def run(project):
    """Iteration 3 is logged, lost with the crash, and done again."""
    presets = [f"--config={ROOT}/configs/loggers/{name}.yaml" for name in ("wandb", "tensorboard")]
    fit = ["fit", "-c", "tiny.yaml", *presets, "--trainer.default_root_dir=run", "--checkpoint_every=2"]
    with pytest.raises(CrashError):
        main([*fit, *CRASH])
    assert main([*fit, "--ckpt_path=last"]) == 0
    return project / "run"


@pytest.fixture(scope="module")
def sessions(run):
    """For each start of the run, wandb's records by kind."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    wandb.teardown()  # before which 0.22 has not flushed its files
    found = []
    for file in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        found.append({"folder": file.parent / "files"})
        for record in map(Record.FromString, log_entries(file.read_bytes())):
            kind = record.WhichOneof("record_type")
            found[-1].setdefault(kind, []).append(getattr(record, kind))
    return found


def log_entries(data, block=32768, header=7):
    """LevelDB's log format, after a header of wandb's own: an entry is cut into pieces where it crosses a block."""
    at, entry = header, b""
    while at + header <= len(data):
        if block - at % block < header:
            at += block - at % block
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        entry += data[at + header : (at := at + header + length)]
        if kind in (1, 4):  # whole, or the last piece
            yield entry
            entry = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def recorded(run):
    """The cells of metrics.csv, by name and step."""
    rows = read_metrics(run)
    return {(name, int(row["step"])): float(row[name]) for row in rows for name in row if name != "step" and row[name]}


def test_wandb_has_every_metric_against_the_iteration_in_one_run(run, sessions):
    rows = [as_dict(record.item) for session in sessions for record in session["history"]]
    logged = {(name, row["trainer/global_step"]): value for row in rows for name, value in row.items()}
    first, second = (session["run"][0] for session in sessions)

    assert ("val/score", 0) in recorded(run)
    assert {cell: logged[cell] for cell in recorded(run)} == pytest.approx(recorded(run), rel=1e-5)
    assert (first.run_id, first.display_name, first.project) == (second.run_id, "run", "lit-rlhf")
    assert [session["exit"][0].exit_code for session in sessions] == [1, 0]
    assert sorted(path.name for path in Path().iterdir()) == ["run", "tiny.yaml", "train.jsonl"]


def test_wandb_has_the_config_the_responses_and_the_events(run, sessions):
    session = sessions[1]
    config = {name: value for record in session["config"] for name, value in as_dict(record.update).items()}
    (table,) = (json.loads(file.read_text()) for file in session["folder"].glob("media/table/rollouts*"))
    rows = [as_dict(record.item) for record in session["history"]]

    assert (config["data.max_new_tokens"], config["trainer.callbacks"]) == (6, "Warn")
    responses = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert responses == read_jsonl(run / "rollouts/step_000004.jsonl")
    assert [row["trainer/global_step"] for row in rows if "events/warn" in row] == [3, 4]
    assert [(alert.level, alert.text[:16]) for alert in session["alert"]] == [
        ("WARN", f"At step {n}, Warn:") for n in (3, 4)
    ]


def test_tensorboard_has_it_all_once_and_a_prompt_as_text(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugin_util import markdown_to_safe_html

    board = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    logged = [((tag, point.step), point.value) for tag in board.Tags()["scalars"] for point in board.Scalars(tag)]

    def texts(tag):
        return {point.step: point.tensor_proto.string_val[0].decode() for point in board.Tensors(f"{tag}/text_summary")}

    cells = re.findall("<td>([^<]*)</td>", markdown_to_safe_html(texts("rollouts")[4]))  # those with no markup
    assert {cell: dict(logged)[cell] for cell in recorded(run)} == pytest.approx(recorded(run), rel=1e-5)
    assert [step for (tag, step), _ in logged if tag == "reward/score"] == [1, 2, 3, 4]
    assert [step for (tag, step), _ in logged if tag == "events/warn"] == list(texts("events/reason")) == [1, 2, 3, 4]
    assert (
        "max_new_tokens: 6" in texts("config")[0]
        and "data.max_new_tokens: 6" in (run / "tensorboard/hparams.yaml").read_text()
    )
    assert [html.unescape(cell) for cell in cells].count(PROMPT) == 4


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        ("", []),
        ("--trainer.logger TensorBoardLogger", ["mine/tensorboard"]),
        ("--trainer.logger TensorBoardLogger --trainer.logger.save_dir all --trainer.logger.name 1a", ["all/1a/mine"]),
        ("--trainer.logger WandbLogger", ["mine/wandb"]),
    ],
)
def test_one_flag_is_enough_and_no_flag_logs_nothing(project, tmp_path, monkeypatch, flags, written):
    monkeypatch.chdir(tmp_path)
    short = ["--trainer.default_root_dir=mine", "--trainer.max_steps=1"]
    assert main(["fit", "-c", str(project / "tiny.yaml"), *short, *flags.split()]) == 0
    assert [str(file.parent) for name in ("*tfevents*", "offline-run-*") for file in Path().rglob(name)] == written


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_one_tensorboard_logger_serves_a_run_and_its_resume(fit):
    logger = TensorBoardLogger()
    folder = fit(logger=logger, max_steps=1).folder
    fit(logger=logger, folder=folder, ckpt_path="last")
    assert len(list(folder.glob("tensorboard/*tfevents*"))) == 2


def test_a_key_on_the_command_line_does_not_reach_wandb(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def score(response, api_key):\n    return len(response)")
    flags = ["--data.rewards=mine.py:score", '--data.rewards.kwargs={"api_key": "sk-0123456789abcdef"}']
    flags += ["--trainer.logger=WandbLogger", "--trainer.default_root_dir=mine", "--trainer.max_steps=1"]
    monkeypatch.setattr(sys, "argv", ["lit-rlhf", "fit", "-c", str(project / "tiny.yaml"), *flags])
    assert main() == 0

    written = b"".join(file.read_bytes() for file in Path("mine").rglob("*") if file.is_file())
    assert b"--data.rewards.kwargs" in written and b"sk-0123456789abcdef" not in written


def test_a_logger_that_cannot_start_gets_one_line(project, tmp_path, monkeypatch, capsys):
    import wandb

    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(wandb, "init", refuse)
    for library in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(lightnings_tensorboard, library, False)

    for logger, fix in (("WandbLogger", "wandb login"), ("TensorBoardLogger", "pip install")):
        assert main(["fit", "-c", str(project / "tiny.yaml"), "--trainer.logger", logger]) == 2
        assert fix in (err := capsys.readouterr().err) and err.count("\n") == 1
    assert not list(Path().glob("runs/*"))


class Down(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


@contextmanager
def online(handler, monkeypatch):
    """Points wandb at a stand-in for its server."""
    import wandb

    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"MODE": "online", "BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "a" * 40}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        wandb.teardown()  # or it keeps the settings that it began with
        try:
            yield
        finally:
            wandb.teardown()
            server.shutdown()


def test_an_outage_of_wandb_costs_no_iteration(project, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "5")
    with online(Down, monkeypatch):
        status = main(
            ["fit", "-c", "tiny.yaml", "--trainer.logger=WandbLogger", f"--trainer.default_root_dir={tmp_path}"]
        )

    assert status == 0 and read_metrics(tmp_path)[-1]["step"] == "4" and list(tmp_path.glob("wandb/offline-run-*"))
    assert "cannot be reached" in capsys.readouterr().err


class GoesDown(Down):
    """Answers as much as a run needs to start, until the outage. From then on it leaves each request waiting."""

    began, ended = threading.Event(), threading.Event()

    def do_POST(self):
        request = self.rfile.read(int(self.headers["Content-Length"]))
        if self.began.is_set():
            self.ended.wait(600)
            return
        if b"mutation" in request and b"upsertBucket" not in request:  # such as an upload, which it then retries
            self.send_error(503)
            return
        bucket = {"id": "1", "name": RUN_ID, "project": {"name": "lit-rlhf", "entity": {"name": "me"}}}
        data = {"upsertBucket": {"bucket": bucket}} if b"upsertBucket" in request else {"project": None}
        answer = json.dumps({"data": data | {"viewer": {"id": "1", "entity": "me"}}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)


class Outage(Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            GoesDown.began.set()


def test_an_outage_in_mid_run_holds_up_neither_an_iteration_nor_the_end(project, tmp_path, monkeypatch, capsys):
    """Each iteration has an event, with a table and an alert. A table is what makes wandb wait for the server."""
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    table_threads, log = [], wandb.Run.log

    def note_tables(run, data, **options):
        if any(isinstance(value, wandb.Table) for value in data.values()):
            table_threads.append(threading.current_thread())
        log(run, data, **options)

    monkeypatch.setattr(wandb.Run, "log", note_tables)
    monkeypatch.setenv("WANDB_RUN_ID", RUN_ID)
    monkeypatch.setattr(uploads, "FINISH_SECONDS", 2)
    flags = ["--trainer.logger=WandbLogger", f"--trainer.default_root_dir={tmp_path}"]
    with online(GoesDown, monkeypatch):
        try:
            status = main(["fit", "-c", "tiny.yaml", *flags, f"--trainer.callbacks+={__name__}.Outage"])
            assert wandb.run is None  # or the process's next run would join this one
        finally:
            GoesDown.ended.set()

    assert status == 0 and [row["step"] for row in read_metrics(tmp_path)] == ["0", "1", "2", "3", "4"]
    assert table_threads and threading.main_thread() not in table_threads
    (file,) = tmp_path.glob("wandb/run-*/*.wandb")
    assert f"did not finish in 2 s. Upload the rest later with `wandb sync {file.parent}`" in capsys.readouterr().err
    rows = [as_dict(Record.FromString(entry).history.item) for entry in log_entries(file.read_bytes())]
    assert [row["trainer/global_step"] for row in rows if "reward/score" in row] == [1, 2, 3, 4]
