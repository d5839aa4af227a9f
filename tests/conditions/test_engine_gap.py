import math
import re

import pytest

from lit_rlhf.conditions.engine_gap import FP32_LIMIT, HALF_PRECISION_LIMIT, staleness_allowance
from tests.tiny import ROOT


@pytest.mark.parametrize(
    ("step_kl", "top_p", "top_k", "allowed"),
    [
        (0.002, 1.0, None, 0.04),
        (0.0, 0.5, None, math.log(2) ** 2 / 2),
        (0.0, 1.0, 4, math.log(5 / 4) ** 2 / 2),  # the fifth token, which is at most as likely as each of four
        (0.002, 0.5, 4, 0.04 + math.log(2.5) ** 2 / 2),
    ],
)
def test_overlap_explains_the_step_and_a_token_that_enters_or_leaves(step_kl, top_p, top_k, allowed):
    assert staleness_allowance([step_kl], top_p, top_k) == pytest.approx(allowed)


def test_steps_add_up_as_distances():
    assert staleness_allowance([0.001, 0.004, 0.0], 1.0, None) == pytest.approx(staleness_allowance([0.009], 1.0, None))


def test_the_limits_are_the_documented_ones():
    page = (ROOT / "docs/engines.md").read_text()
    documented = list(map(float, re.search(r"limit is (\S+) in float32 and (\S+) in half precision", page).groups()))
    assert documented == [FP32_LIMIT, HALF_PRECISION_LIMIT]
