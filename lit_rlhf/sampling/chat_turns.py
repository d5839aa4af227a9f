"""An episode as a chat: the policy's turns parsed into messages, and the messages that answer them."""

from collections.abc import Sequence

from lit_rlhf.prompts.reasoning import PROMPT_TAIL
from lit_rlhf.rollout import Messages
from lit_rlhf.sampling.episode import Episode, Turn
from lit_rlhf.tools.parsing import CallParser, Parsed


class ChatTurns:
    def __init__(self, parser: CallParser) -> None:
        self.parser = parser

    async def generate(
        self, episode: Episode, stop: Sequence[str] = (), limit: int | None = None
    ) -> tuple[Turn, Parsed]:
        before = episode.tokenizer.decode(list((episode.prompt.ids + episode.ids)[-PROMPT_TAIL:]))
        turn = await episode.generate(stop, limit)
        opens_reasoning = before.rstrip().endswith(tuple(each.opening for each in self.parser.encoder.reasoning.marks))
        # A turn that was cut off calls nothing, even if what it has so far can be read.
        said = self.parser(turn.text, None if turn.truncated else episode.tools, opens_reasoning)
        episode.messages = [*(episode.messages or []), said.as_message()]
        return turn, said

    def add_replies(self, episode: Episode, messages: Messages, notes: Messages) -> None:
        episode.add_messages(messages, notes)
        episode.messages = [*(episode.messages or []), *messages]
