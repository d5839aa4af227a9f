"""What each value of `algorithm` stands for. An option that the user sets overrides its entry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from lit_rlhf.algorithms.losses import SAPO_TAUS
from lit_rlhf.errors import UsageError, require_between, require_choice, require_positive, warn_idle

USUAL_GROUP_SIZE = 8
MAX_WEIGHT = 1e6  # far from where an advantage would overflow
_GROUP_ADVANTAGES = ("grpo", "dr_grpo", "rloo", "opo", "gdpo", "reinforce_pp_baseline")


@dataclass(frozen=True)
class Algorithm:
    advantage: str | Callable[..., Any]
    policy_loss: str | Callable[..., Any] = "ppo"
    loss_aggregation: str = "token-mean"
    clip_low: float = 0.2
    clip_high: float = 0.2
    sapo_taus: tuple[float, float] = SAPO_TAUS
    kl_in: str = "reward"
    kl_coef: float = 0.01
    mini_batches: int = 1
    gamma: float = 1.0
    lam: float = 0.95
    whiten_advantages: bool = True
    gdpo_weights: Mapping[str, float] | None = None
    critic: str | None = None
    critic_lam: float | None = None
    critic_lr: float = 1e-5
    critic_warmup_iterations: int = 0
    value_clip: float = 0.2
    # Not options. The first two are what DAPO asks of the data, and the others follow from the advantage.
    resample_flat_groups: int = 0
    overlong_buffer: float = 0.0  # as a share of max_new_tokens
    has_critic: bool = False
    compares_responses: bool = False

    def __post_init__(self) -> None:
        require_between(0, kl_coef=self.kl_coef, critic_lr=self.critic_lr)
        require_between(0, critic_warmup_iterations=self.critic_warmup_iterations)
        require_between(0, 1, gamma=self.gamma, lam=self.lam, critic_lam=self.critic_lam)
        for weight in (self.gdpo_weights or {}).values():
            require_between(-MAX_WEIGHT, MAX_WEIGHT, gdpo_weights=weight)
        require_positive(value_clip=self.value_clip)

    @classmethod
    def choose(cls, name: str, **options: Any) -> "Algorithm":
        """The named algorithm, with each option that is not `None` laid over it."""
        require_choice("algorithm", name, ALGORITHMS)
        given = {option: value for option, value in options.items() if value is not None}
        chosen = replace(ALGORITHMS[name], **given)
        if chosen.advantage == "gdpo":
            if given.get("kl_in", "loss") != "loss":
                raise UsageError("GDPO reads each reward by itself, and would miss a KL in their sum. Set kl_in: loss.")
            chosen = replace(chosen, kl_in="loss")
        # A user's own advantage gets what the algorithm's would: a critic under PPO, groups under GRPO.
        kind = chosen.advantage if chosen._is_built_in else ALGORITHMS[name].advantage
        chosen = replace(chosen, has_critic=kind == "gae", compares_responses=kind in _GROUP_ADVANTAGES)
        idle = {option: value for option, value in given.items() if option not in chosen.options_in_force()}
        warn_idle(f"with algorithm {name}, advantage {chosen.advantage} and loss {chosen.policy_loss}", **idle)
        return chosen

    def options_in_force(self) -> dict[str, Any]:
        idle: set[str] = set()
        if not self.has_critic:
            idle |= {"critic", "critic_lr", "critic_warmup_iterations", "value_clip", "lam", "critic_lam"}
        if self._is_built_in and self.advantage not in ("gae", "reinforce_pp"):
            idle |= {"gamma"} if self.advantage in ("reinforce_pp_baseline", "gdpo") else {"gamma", "whiten_advantages"}
        if self.advantage != "gdpo":
            idle |= {"gdpo_weights"}
        idle |= {"clip_low", "clip_high"} if self.policy_loss == "sapo" else {"sapo_taus"}
        return {option: getattr(self, option) for option in ALGORITHM_OPTIONS if option not in idle}

    @property
    def rescales_advantages(self) -> bool:
        return self.advantage in ("grpo", "gdpo") or bool(self.options_in_force().get("whiten_advantages"))

    @property
    def _is_built_in(self) -> bool:
        return isinstance(self.advantage, str) and self.advantage.isidentifier()


_NOT_OPTIONS = ("resample_flat_groups", "overlong_buffer", "has_critic", "compares_responses")
ALGORITHM_OPTIONS = tuple(field.name for field in fields(Algorithm) if field.name not in _NOT_OPTIONS)

_GRPO = Algorithm("grpo", kl_in="loss")
# These losses differ from PPO's only once the policy has moved, so they take several updates.
_BY_TOKEN = replace(_GRPO, mini_batches=4)
_BY_RESPONSE = replace(_BY_TOKEN, loss_aggregation="seq-mean-token-mean")

ALGORITHMS = {
    "ppo": Algorithm("gae", kl_coef=0.05, mini_batches=4),
    "grpo": _GRPO,
    "dr_grpo": replace(_GRPO, advantage="dr_grpo", loss_aggregation="seq-mean-token-sum-norm", kl_coef=0.0),
    "dapo": replace(_BY_TOKEN, clip_high=0.28, kl_coef=0.0, resample_flat_groups=9, overlong_buffer=0.2),
    "gdpo": replace(_GRPO, advantage="gdpo"),
    "opo": replace(_GRPO, advantage="opo", kl_coef=0.0),
    "rloo": Algorithm("rloo"),
    "reinforce_pp": Algorithm("reinforce_pp"),
    "reinforce_pp_baseline": Algorithm("reinforce_pp_baseline"),
    "remax": Algorithm("remax"),
    # A whole response's ratio stays far nearer to 1 than a token's, hence the narrow clip.
    "gspo": replace(_BY_RESPONSE, policy_loss="gspo", clip_low=3e-4, clip_high=4e-4),
    "gmpo": replace(_BY_RESPONSE, policy_loss="gmpo", clip_low=0.4, clip_high=0.4),
    "sapo": replace(_BY_RESPONSE, policy_loss="sapo"),
    "cispo": replace(_BY_TOKEN, policy_loss="cispo", clip_low=1.0, clip_high=0.28),
    "dppo": replace(_BY_TOKEN, policy_loss="dppo_tv", clip_low=0.15, clip_high=0.15),
    "dppo_kl": replace(_BY_TOKEN, policy_loss="dppo_kl", clip_low=0.05, clip_high=0.05),
}
