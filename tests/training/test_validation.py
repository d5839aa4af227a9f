import itertools
import math
from statistics import stdev

import pytest

from lit_rlhf.conditions import Drop, Reading
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.training.validation import Validation, validation_metric_names
from tests.tiny import read_jsonl, read_metrics


def validate(*batches):
    """Each batch is a list of prompts, and each of those a source and its responses' scores."""
    validation, numbers = Validation(), itertools.count()
    for batch in batches:
        prompts = [(Prompt(f"p{next(numbers)}", None, {"data_source": name}), each) for name, each in batch]
        samples = [Sample(prompt, "r", (1,)) for prompt, each in prompts for _ in each]
        scores = [Scores(score) for _, each in batch for score in each]
        validation.add(Rollout.collate(samples, [[0.0]] * len(samples), scores, len(batch[0][1])))
    return validation.metrics()


def test_mean_and_pass_at_k_by_source_with_errors_over_prompts():
    metrics = validate([("a", [1, 0]), ("b", [0, 0.9])], [("a", [1, math.nan]), ("a", [0, 0]), (None, [math.nan] * 2)])

    means = [0.5, 0.45, 1, 0]
    expected = {"val/score": sum(means) / 4, "val/score_stderr": stdev(means) / 2, "val/unscored": 0.3}
    expected |= {"val/pass@2": 0.5, "val/pass@2_stderr": stdev([1, 0, 1, 0]) / 2}
    expected |= {"val/a/score": 0.5, "val/a/score_stderr": 0.5 / 3**0.5, "val/a/pass@2": 2 / 3, "val/b/pass@2": 0}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert math.isnan(metrics["val/other/score"])


@pytest.mark.parametrize("metric", ["val/score", "val/pass@16"])
@pytest.mark.parametrize(("prompts", "fires"), [(20, False), (500, True)])
def test_a_drop_is_judged_by_the_number_of_prompts_and_not_of_responses(metric, prompts, fires):
    drop = Drop(metric)
    for step, solved in enumerate((0.6, 0.4)):
        metrics = validate([("a", [float(row < solved * prompts)] * 16) for row in range(prompts)])
        reason = drop.update(Reading(step, 0.5, metrics))
    assert bool(reason) == fires


def test_validation_has_its_own_sampling_and_rewards_and_logs_the_names_that_it_promised(fit):
    def words(response):
        return len(response.split())

    rows = [{"prompt": "m " * size, "data_source": name} for size, name in enumerate(["x/v1.0", "x/v1.0", "a <b>"], 1)]
    own = {"val_samples_per_prompt": 3, "val_max_new_tokens": 9, "val_rewards": [words], "val_pass_score": 7}
    run = fit(data={"val_files": rows} | own, max_steps=1, enable_checkpointing=False)

    logged = {name: float(value) for name, value in read_metrics(run.folder)[0].items() if name.startswith("val/")}
    responses = [row["response"] for row in read_jsonl(run.folder / "validation/step_000000.jsonl")]
    lengths = list(map(words, responses))
    assert sorted(logged) == sorted(validation_metric_names(run.data))
    assert len(set(responses)) > 3 and len(responses) == 9 and 6 < max(lengths) <= 9
    assert logged["val/x/v1.0/score"] == pytest.approx(sum(lengths[:6]) / 6)
    assert logged["val/a_b_/pass@3"] == (max(lengths[6:]) >= 7)
    assert run.column("reward/score")[0] <= 1


def test_copies_of_a_prompt_count_once_in_a_standard_error(fit):
    def errors(copies):
        problems = [{"prompt": letter, "answer": str(at % 3)} for at, letter in enumerate("abcd")]
        rows = [row | {"extra_info": {"index": copy}} for copy in range(copies) for row in problems]
        data = {"train_files": rows, "val_files": rows, "prompts_per_iteration": len(rows)}
        with pytest.warns(UserWarning, match="training prompts too"):
            run = fit(data=data | {"rewards": [lambda ground_truth: float(ground_truth)]}, max_steps=1)
        return [run.column(f"{section}/score_stderr")[0] for section in ("val", "reward")]

    assert errors(8) + errors(1) == pytest.approx([stdev([0, 1, 2, 0]) / 2] * 4)
