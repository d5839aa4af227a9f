"""From a launch's keys to a config, with the status of each key."""

from collections.abc import Iterable
from dataclasses import dataclass

from lit_rlhf.verl import corrections, learning, rollouts, running
from lit_rlhf.verl.defaults import in_full
from lit_rlhf.verl.draft import Draft, KeyStatus
from lit_rlhf.verl.keys import Keys
from lit_rlhf.verl.unmapped_keys import explain

_STEPS = (
    learning.carry_models,
    learning.carry_algorithm,
    learning.carry_optimizer,
    learning.carry_updates,
    learning.carry_kl,
    learning.carry_loss,
    corrections.carry_weights,
    corrections.carry_rejection,
    rollouts.carry_prompts,
    rollouts.carry_sampling,
    rollouts.carry_rewards,
    running.carry_engine,
    running.carry_devices,
    running.carry_routing_replay,
    running.carry_schedule,
    running.carry_outputs,
)
_REQUIRED = {"model.path": "model.policy", "data.train_files": "data.train_files"}


@dataclass(frozen=True)
class Conversion:
    config: str  # YAML
    carried: list[str]  # keys as the launch spelt them, as in `statuses`
    statuses: dict[str, tuple[KeyStatus, str]]  # of all the other keys, with reasons
    notes: list[str]


def convert(overrides: Iterable[str]) -> Conversion:
    keys = Keys(overrides)
    draft = Draft(keys)
    for step in _STEPS:
        step(draft)

    carried = []
    statuses: dict[str, tuple[KeyStatus, str]] = {}
    for name, spellings in keys.spellings.items():
        if name in keys.unresolved:
            status = (
                KeyStatus.UNRESOLVED,
                f"{keys.unresolved[name]} is not known, so the key is left out. Add it as KEY=VALUE",
            )
        elif name in draft.carried and not draft.status(name):
            carried += spellings
            continue
        else:
            status = draft.status(name) or explain(keys, name)
        statuses |= dict.fromkeys(spellings, status)
    notes = [f"Set {option}: there is no {in_full(key)}." for key, option in _REQUIRED.items() if not keys[key]]
    return Conversion(draft.render(), carried, statuses, notes)
