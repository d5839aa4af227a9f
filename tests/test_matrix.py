"""A slice of benchmarks/matrix: the features that interact most, with the engine that needs no vLLM."""

import itertools

import pytest

from benchmarks.matrix.levels import build_policies
from benchmarks.matrix.pairs import pairs
from benchmarks.matrix.rl import RLBench
from benchmarks.matrix.supervised import SupervisedBench

pytestmark = pytest.mark.slow

RL, SUPERVISED = RLBench.matrix, SupervisedBench.matrix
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
def policies(tmp_path_factory):
    return build_policies(tmp_path_factory.mktemp("policy"))


@pytest.mark.parametrize("matrix", [RL, SUPERVISED], ids=["rl", "supervised"])
def test_the_cases_hold_every_pair_that_is_not_refused(matrix):
    cases = list(matrix.working_cases(seed=0))
    met = set().union(*map(pairs, cases))

    for first, second in itertools.combinations(matrix.features, 2):
        for one, other in itertools.product(matrix.features[first], matrix.features[second]):
            is_met = frozenset({(first, one), (second, other)}) in met
            assert is_met != matrix.is_refused({first: one, second: other})
    assert cases == list(matrix.working_cases(seed=0)) != list(matrix.working_cases(seed=1))


# Validation must leave the trainer's arithmetic as it was, and FSDP2 must not rebuild a micro-batch to cast it.
KNOWN_TRAPS = [
    RL.plainest | {"resume": "in_place"},
    RL.plainest | {"model": "mixture", "ranks": "fsdp", "precision": "bf16-mixed"},
]


@pytest.mark.parametrize("case", [*RL.working_cases(0, SLICE), *KNOWN_TRAPS], ids=name)
def test_features_work_together(policies, tmp_path, case):
    RLBench(policies).check_works(case, tmp_path)


def test_so_do_those_of_a_supervised_task(policies, tmp_path):
    levels = {"task": "dpo", "model": "images", "weights": "lora", "callbacks": "steering", "resume": "in_place"}
    SupervisedBench(policies).check_works(SUPERVISED.plainest | levels, tmp_path)


@pytest.mark.parametrize(("levels", "option"), [each for each in RL.refused if "engine" not in each[0]], ids=name)
def test_those_that_cannot_are_refused_at_the_start_by_name(policies, tmp_path, levels, option):
    RLBench(policies).check_refused(levels, option, tmp_path)
