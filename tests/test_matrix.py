"""A slice of benchmarks/matrix.py: the features that interact most, with the engine that needs no vLLM."""

import itertools

import pytest

from benchmarks.matrix import FEATURES, PLAINEST, REFUSED, Bench, build_policies, is_refused, pairs, working_cases

pytestmark = pytest.mark.slow

SLICE = {
    "algorithm": ["ppo", "grpo"],
    "model": ["dense", "mixture", "images"],
    "ranks": ["one", "fsdp", "experts"],
    "teacher": ["no_teacher", "teacher"],
    "weights": ["whole", "lora"],
    "callbacks": ["steering"],
    "resume": ["in_place", "resized"],
    "precision": ["32-true", "bf16-mixed"],
}


def name(case):
    return "-".join(case.values()) if isinstance(case, dict) else ""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(build_policies(tmp_path_factory.mktemp("policy")))


def test_the_cases_hold_every_pair_that_is_not_refused():
    cases = list(working_cases(seed=0))
    met = set().union(*map(pairs, cases))

    for first, second in itertools.combinations(FEATURES, 2):
        for one, other in itertools.product(FEATURES[first], FEATURES[second]):
            assert (frozenset({(first, one), (second, other)}) in met) != is_refused({first: one, second: other})
    assert cases == list(working_cases(seed=0)) != list(working_cases(seed=1))


# Validation must leave the trainer's arithmetic as it was, and FSDP2 must not rebuild a micro-batch to cast it.
KNOWN_TRAPS = [
    PLAINEST | {"resume": "in_place"},
    PLAINEST | {"model": "mixture", "ranks": "fsdp", "precision": "bf16-mixed"},
]


@pytest.mark.parametrize("case", [*working_cases(0, SLICE), *KNOWN_TRAPS], ids=name)
def test_features_work_together(bench, tmp_path, case):
    bench.check_works(case, tmp_path)


@pytest.mark.parametrize(("levels", "option"), [each for each in REFUSED if "engine" not in each[0]], ids=name)
def test_those_that_cannot_are_refused_at_the_start_by_name(bench, tmp_path, levels, option):
    bench.check_refused(levels, option, tmp_path)
