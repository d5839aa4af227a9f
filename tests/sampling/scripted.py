"""The real collector around an engine that says what a test wants."""

from contextlib import closing
from types import SimpleNamespace

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from lit_rlhf.engines import Completion, Engine, Sampling
from lit_rlhf.engines.sampler import Sampler
from lit_rlhf.parallel.stopwatch import Stopwatch
from lit_rlhf.prompts.encoding import PromptEncoder
from lit_rlhf.rollout import Prompt
from lit_rlhf.sampling.agent_loop import EpisodeStart
from lit_rlhf.sampling.collector import Collector, RankBatch
from lit_rlhf.sampling.multi_turn_config import MultiTurnConfig
from lit_rlhf.tools.toolbox import Toolbox

CPU = torch.device("cpu")
END = "<|end|>"
# A call and its result as Qwen writes them.
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=TEMPLATE, special=(END, "<|start|>"), phrases=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: place for place, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(list(special))
    core.add_tokens(list(phrases))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token=special[0])


class Scripted(Engine):
    """`say` gives the ids that follow a request's."""

    def __init__(self, say):
        self.say, self.batches = say, []

    def start(self, source, device, longest):
        pass

    def load_weights(self, weights):
        pass

    def generate(self, requests, sampling):
        self.batches.append((requests, sampling))
        said = [tuple(self.say(request.prompt))[: sampling.max_new_tokens] for request in requests]
        return [
            Completion(ids, (-1.0,) * len(ids), "stop" if ids[-1] in sampling.stop_ids else "length") for ids in said
        ]


def collector_for(engine, agent_loop, longest=9999, most_episodes=None):
    host = SimpleNamespace(policy_source=None, policy_weights=lambda: None)
    return closing(Collector(Sampler(engine, host, CPU, longest), agent_loop, longest, most_episodes))


def collect(engine, agent_loop, prompts, sampling, longest=9999, iterations=1, most_episodes=None):
    order = RankBatch(0, [EpisodeStart(prompt, row, sampling) for row, prompt in enumerate(prompts)])
    with collector_for(engine, agent_loop, longest, most_episodes) as collector:
        for _ in range(iterations):
            responses = collector.collect(order, Stopwatch(CPU), 0, None)
            collector.release()
    return [response.sample for response in responses]


def converse(turns, rows=({},), tools=None, environment=None, function=None, tokenizer=None, stops=(END,), **options):
    """The policy writes `turns`, one after the other, in each row's episode. Gives the samples."""
    tokenizer = tokenizer or byte_tokenizer()
    scripts = [tuple(tokenizer.encode(turn, add_special_tokens=False)) for turn in turns]
    toolbox = Toolbox(tools, environment, options.pop("timeout", 60), options.pop("threads", None))
    toolbox.inspect()
    encoder = PromptEncoder(tokenizer, chat=True, tools=toolbox.schemas)
    sampling = Sampling(options.pop("limit", 2000), frozenset(tokenizer.convert_tokens_to_ids(list(stops))))
    iterations, asked = options.pop("iterations", 1), options.pop("prompt", "Go.")
    multi_turn = MultiTurnConfig(function, toolbox, **options)
    multi_turn.check(encoder, sampling.stop_ids)
    prompts = encoder.encode([Prompt(asked, columns=row, origin=f"row {at}") for at, row in enumerate(rows)])

    def say(ids):
        text = tokenizer.decode(ids)
        for turn, script in zip(turns, scripts, strict=True):
            _, found, text = text.partition(turn)
            if not found:
                return script
        return scripts[-1]

    agent_loop = multi_turn.agent_loop(encoder, sampling.stop_ids, 9999)
    return collect(Scripted(say), agent_loop, prompts, sampling, 9999, iterations, multi_turn.most_episodes)
