from types import SimpleNamespace

import pytest

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    ReferenceReset,
    Rollback,
)
from tests.callbacks.scripted import Scripted, run, told


def resets(folder, callbacks, bad, **attributes):
    """The steps whose weights became the reference."""
    module, clocks = Scripted(lambda step: {"bad": bad[step - 1]}, **attributes), []
    module.reset_reference = lambda: clocks.append(int(module.clock))
    run(folder, module, callbacks, len(bad))
    return clocks


def test_the_interval_counts_from_the_last_reset_of_either_kind(tmp_path):
    assert resets(tmp_path, [ReferenceReset(3, "bad > 0")], [0, 0, 0, 1, 0, 0, 0]) == [3, 4, 7]
    assert told(tmp_path)[1][1] == "bad is 1, above 0, so make the policy the new reference"


@pytest.mark.parametrize(("bad", "clocks"), [([0, 0, 0, 1, 0, 0, 0], [3, 0, 7]), ([0, 1, 0], [3])])
def test_a_rollback_replaces_a_reference_that_is_later_than_its_weights(tmp_path, bad, clocks):
    assert resets(tmp_path, [ReferenceReset(3), Rollback("bad > 0")], bad) == clocks


@pytest.mark.parametrize(
    ("host", "message"), [({"use_reference": False}, "needs a reference"), ({"lora": 8}, "lora_rank")]
)
def test_it_refuses_a_host_with_no_reference_of_its_own(host, message):
    with pytest.raises(UsageError, match=message):
        ReferenceReset(3).attach(None, SimpleNamespace(reset_reference=None, **host))
