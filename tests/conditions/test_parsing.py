import pytest

from lit_rlhf import UsageError
from lit_rlhf.conditions import Above, Below, parse_conditions


def test_text_becomes_a_condition():
    above, below = parse_conditions(["val/my loss>5e1", " kl < -0.5 "])
    assert (type(above), above.metric, above.limit) == (Above, "val/my loss", 50)
    assert (type(below), below.metric, below.limit) == (Below, "kl", -0.5)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("loss >> 5", "'loss > 5'"),
        ("loss <= 5", "'loss < 5'"),
        ("RewardHaking", "'RewardHacking'"),
        ("loss > big", "NUMBER"),
    ],
)
def test_text_that_cannot_be_read_gets_a_hint(text, hint):
    with pytest.raises(UsageError, match=f"Cannot read the condition '{text}'.*{hint}"):
        parse_conditions([text])
