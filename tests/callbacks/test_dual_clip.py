from types import SimpleNamespace

import pytest

from lit_rlhf import Objective
from lit_rlhf.callbacks import (
    DualClip,
)
from tests.callbacks.scripted import play, told, trace


@pytest.mark.parametrize(
    ("when", "bad", "bound", "events"),
    [(None, [0], 3, []), ("bad > 0", [0], None, []), ("bad > 0", [0, 1, 1, 0], 3, [2])],
)
def test_it_caps_the_ratio_always_or_from_its_first_firing(tmp_path, when, bad, bound, events):
    clip = play(tmp_path, [DualClip(when=when)], {"bad": bad}, objective=Objective(clip_high=0.3)).objective.clip
    assert (clip.dual, clip.high) == (bound, 0.3) and [step for step, _ in told(tmp_path)] == events


def test_once_on_it_is_on_after_a_resume():
    before, after, host = DualClip(2, "bad > 0"), DualClip(2, "bad > 0"), SimpleNamespace(objective=Objective())
    trace(before, "switched_on", [{"bad": 1}])
    after.load_state_dict(before.state_dict())
    after.attach(None, host)
    assert host.objective.clip.dual == 2
