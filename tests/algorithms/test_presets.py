import pytest

from lit_rlhf import UsageError
from lit_rlhf.algorithms.presets import ALGORITHMS, USUAL_GROUP_SIZE, Algorithm
from tests.tiny import ROOT

pytestmark = pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
CLIPS = {"gspo": (3e-4, 4e-4), "cispo": (1, 0.28), "dapo": (0.2, 0.28)}
CLIPS |= {"gmpo": (0.4, 0.4), "dppo": (0.15, 0.15), "dppo_kl": (0.05, 0.05)}


@pytest.mark.parametrize("name", ALGORITHMS)
def test_the_defaults_are_those_in_the_manual(name):
    lines = (ROOT / "docs/algorithms.md").read_text(encoding="utf-8").splitlines()
    row = next(line for line in lines if line.startswith(f"| `{name}` |")).split(" | ")
    chosen = Algorithm.choose(name, kl_coef=None)
    samples = USUAL_GROUP_SIZE if chosen.compares_responses else 1

    assert row[2:6] == [str(samples), str(chosen.mini_batches), chosen.kl_in, f"{chosen.kl_coef:g}"]
    assert chosen.has_critic == ("critic" in row[1])
    assert (chosen.clip_low, chosen.clip_high) == CLIPS.get(name, (0.2, 0.2))
    assert (chosen.gamma, chosen.lam, chosen.whiten_advantages) == (1, 0.95, True)
    assert (chosen.critic_lr, chosen.critic_warmup_iterations, chosen.value_clip) == (1e-5, 0, 0.2)


@pytest.mark.parametrize("own", ["mine.py:centred", sum])
def test_a_users_advantage_gets_what_the_algorithms_would(own):
    ppo, grpo = (Algorithm.choose(name, advantage=own, gamma=0.5) for name in ("ppo", "grpo"))
    assert (ppo.has_critic, ppo.compares_responses, grpo.has_critic, grpo.compares_responses) == (1, 0, 0, 1)


def test_a_built_in_advantage_brings_its_own_needs():
    chosen = Algorithm.choose("ppo", advantage="rloo")
    assert (chosen.has_critic, chosen.compares_responses) == (False, True)


@pytest.mark.parametrize(
    ("name", "idle"),
    [
        ("ppo", []),
        ("reinforce_pp", ["lam"]),
        ("reinforce_pp_baseline", ["gamma", "lam"]),
        ("grpo", ["gamma", "lam", "whiten_advantages"]),
    ],
)
@pytest.mark.filterwarnings("always")
def test_an_idle_option_is_named(name, idle, usage_warnings):
    Algorithm.choose(name, gamma=0.0, lam=0.0, whiten_advantages=False)
    assert sorted(message.split()[0] for message in usage_warnings()) == idle


def test_which_advantages_are_rescaled():
    assert [Algorithm.choose(name).rescales_advantages for name in ("ppo", "grpo", "rloo")] == [True, True, False]
    assert not Algorithm.choose("ppo", whiten_advantages=False).rescales_advantages


@pytest.mark.parametrize(
    "option", [{"kl_coef": -1}, {"critic_warmup_iterations": -1}, {"gamma": 1.1}, {"value_clip": 0}], ids=str
)
def test_an_option_out_of_range_is_named(option):
    with pytest.raises(UsageError, match=f"{min(option)} must be"):
        Algorithm.choose("ppo", **option)


def test_a_misspelt_algorithm_gets_the_nearest():
    with pytest.raises(UsageError, match="Did you mean 'grpo'"):
        Algorithm.choose("gpro")
