"""The options that make a response an episode of several turns, and the agent loop that follows from them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from lit_rlhf.errors import UsageError, require_choice, require_positive, warn_idle
from lit_rlhf.prompts.between_turns import TurnWriter
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt
from lit_rlhf.sampling.agent_loop import AgentLoop
from lit_rlhf.sampling.chat_turns import ChatTurns
from lit_rlhf.sampling.episode import EpisodeConfig
from lit_rlhf.sampling.multi_turn import FunctionAgentLoop, ToolAgentLoop
from lit_rlhf.tools.formats import FORMATS
from lit_rlhf.tools.parsing import PROBE_TOOLS, CallParser
from lit_rlhf.tools.toolbox import Toolbox

OBSERVATION_TOKENS = 2048  # that an episode may add to its prompt, unless max_prompt_tokens says how many


@dataclass(frozen=True)
class MultiTurnConfig:
    function: Callable[..., Any] | None
    toolbox: Toolbox
    max_turns: int | None = None
    call_format: str | None = None
    most_episodes: int | None = None

    def __post_init__(self) -> None:
        require_positive(max_turns=self.max_turns, max_concurrent_episodes=self.most_episodes)
        if self.call_format is not None:
            require_choice("tool_call_format", self.call_format, FORMATS)
        if self.function and self.toolbox:
            raise UsageError("A rollout_function calls its own tools. Remove data.tools and data.environment.")
        if not self.has_turns:
            options = {"max_turns": self.max_turns, "tool_call_format": self.call_format}
            warn_idle("without tools, an environment or a rollout_function", **options)

    @property
    def has_turns(self) -> bool:
        return bool(self.function or self.toolbox)

    def check(self, encoder: PromptEncoder, stop_ids: Collection[int]) -> None:
        """Refuse a chat template under which the policy could not call a tool, or would never see its result."""
        if self.toolbox:
            TurnWriter(encoder, Prompt("A question", origin="A prompt with tools"), PROBE_TOOLS, stop_ids).check()
            CallParser(encoder, stop_ids, self.call_format).require_format()

    def longest_prompt(self, read: int, wanted: int | None, limit: int | None) -> int:
        """An episode may write its own prompt, which no file shows. All in tokens."""
        if not (self.function or self.toolbox.environments):
            return read
        longest = wanted or read + OBSERVATION_TOKENS
        return min(longest, limit or longest)

    def agent_loop(self, encoder: PromptEncoder, stop_ids: Collection[int], longest: int) -> AgentLoop:
        def chat_turns() -> ChatTurns:
            return ChatTurns(CallParser(encoder, stop_ids, self.call_format))

        rules = EpisodeConfig(encoder, longest, self.max_turns)
        if self.function:
            return FunctionAgentLoop(rules, self.function, chat_turns)
        return ToolAgentLoop(rules, self.toolbox, chat_turns()) if self.toolbox else AgentLoop(encoder)
