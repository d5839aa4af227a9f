"""GRPO in an environment with a tool: python examples/lockers.py [MODEL] [ITERATIONS]

A locker's code is new in each task, so the policy can only learn to look it up. From a config, the environment is
`data.environment: examples/lockers.py:Lockers`.
"""

import random
import sys

from lightning.pytorch import seed_everything

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule


class Lockers:
    def reset(self, seed, **row):
        dice = random.Random(seed)
        self.codes = {number: str(dice.randint(100, 999)) for number in range(10, 100)}
        slip, self.wanted = dice.sample(list(self.codes), 2)
        return f"What is the code of locker {slip}? No, of {self.wanted}."

    def look_up(self, locker: int) -> str:
        """Gives a locker's code.

        Args:
            locker: The locker's number.
        """
        return self.codes[locker]


def gave_the_code(completions, environments):
    answers = [chat[-1]["content"] if chat[-1]["role"] == "assistant" else "" for chat in completions]
    return [float(each.codes[each.wanted] in answer) for answer, each in zip(answers, environments, strict=True)]


# SmolLM2's chat template lists no tools and writes no calls, so the prompt shows one. Qwen's would need no such help.
SHOWN = [
    {"role": "system", "content": "Always call the tool first."},
    {"role": "user", "content": "What is the code of locker 12?"},
    {"role": "assistant", "content": '<tool_call>{"name": "look_up", "arguments": {"locker": 12}}</tool_call>'},
    {"role": "tool", "content": "805"},
    {"role": "assistant", "content": "It is 805."},
]


def train(policy="HuggingFaceTB/SmolLM2-135M-Instruct", iterations=12, **episodes):
    seed_everything(0)
    rows = [{"prompt": [*SHOWN, {"role": "user", "content": ""}], "seed": seed} for seed in range(1048)]
    data = RolloutDataModule(
        rows[:1000],
        rows[1000:],
        tool_call_format="hermes",
        max_turns=2,
        max_new_tokens=64,
        max_prompt_tokens=128,
        prompts_per_iteration=3,
        **episodes,
    )
    trainer = RLHFTrainer(max_steps=int(iterations), val_check_interval=int(iterations), enable_checkpointing=False)
    trainer.fit(RLHFModule(policy, "grpo", actor_lr=3e-5, use_reference=False), datamodule=data)


if __name__ == "__main__":
    train(*sys.argv[1:], environment=Lockers, rewards=[gave_the_code])
