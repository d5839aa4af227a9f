"""docs/reference/ is what the code generates, and it describes every metric that runs log."""

import re

from lit_rlhf import DPOModule, RewardModule, RLHFModule, SFTModule
from lit_rlhf.callbacks import EntropyBonus, Leash
from scripts.reference.metrics import METRICS
from scripts.reference.pages import FOLDER, pages
from tests.tasks.tasks import TaskRun
from tests.tiny import PROMPTS, read_metrics, share_of_a

DESCRIBED = [name for meanings in METRICS.values() for names in meanings for name in names.split()]
FILLED_IN = {
    "NAME": "share_of_a",
    "OUTCOME": "(wrong|unparsed|timeout|crashed|invalid|abstained)",
    "SOURCE": "(even|odd)",
    "K": "2",
}


def undescribed(names):
    patterns = [re.sub("[A-Z]+", lambda word: FILLED_IN.get(word[0], "-"), name) for name in DESCRIBED]
    return {name for name in names if name != "step" and not re.fullmatch("|".join(patterns), name)}


def test_the_reference_is_current():
    written = {page.name: page.read_text(encoding="utf-8") for page in FOLDER.iterdir()}
    assert written == pages(), "Run python -m scripts.reference"


def test_the_metrics_that_are_declared_are_those_that_are_described(tiny):
    supervised = [kind(tiny()) for kind in (SFTModule, RewardModule, DPOModule)]
    declared = {
        *RLHFModule(tiny(), teacher=tiny()).training_metrics,
        *(name for each in supervised for name in (*each.training_metrics, *each.validation_metrics)),
        *(name for each in (EntropyBonus(), Leash("step > 0")) for name in each.logged_metrics()),
    }
    assert undescribed(declared) == set(), "Describe it in scripts/reference/metrics.py"
    assert {name for name in DESCRIBED if name.islower() and not name.startswith("val/")} - declared == set()


def test_every_metric_of_real_runs_is_described(fit, tiny, tmp_path):
    held_out = [{"prompt": f"{text} a", "data_source": ("even", "odd")[at % 2]} for at, text in enumerate(PROMPTS[:4])]
    data = {"rewards": [share_of_a], "val_files": held_out, "val_samples_per_prompt": 2}
    runs = [fit(model={"teacher": tiny()}, data=data, max_steps=1), TaskRun("dpo", tmp_path / "dpo", tiny("llama"))]
    logged = {name for run in runs for name in read_metrics(run.folder)[0]}

    assert {"val/odd/pass@2", "critic/loss", "train/margin"} <= logged
    assert undescribed(logged) == set(), "Describe it in scripts/reference/metrics.py"
