"""One rank of a cluster of H100s, through an iteration's passes and updates. It needs a process of its own.

Every sequence is at its longest, so that all ranks have equal work and this one speaks for them, or for its stage.
In a mixture, all experts get equally many tokens.
"""

import math
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import torch
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from transformers import AutoConfig

from lit_rlhf.checks.memory import GPU_RUNTIME, estimate_memory, estimate_stage
from lit_rlhf.checks.setup import GIB, Machine, Setup
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.models import sizing
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.call_trace import CallTrace, pipeline_context
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.layout import Sequences
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.parallel.pipeline import run_stages
from lit_rlhf.training.optimizers import adamw
from tests.cluster.clock import Clock
from tests.cluster.device import fake_cluster, fake_tensors
from tests.cluster.networks import loss_of, probed, step, with_fake_weights
from tests.tiny import ROOT

SHIPPED = sorted(ROOT.glob("configs/*_7b_*.yaml"))
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
}
LLAMA_8B = QWEN_7B | {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
LLAMA_70B |= {"num_hidden_layers": 80}
PIPELINED = ROOT / "configs/llama3.3_70b_grpo.yaml"
MIXTURE = ROOT / "configs/qwen3_30b_a3b_grpo.yaml"
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
}
QWEN3_1_7B = LLAMA_8B | {"model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936}
QWEN3_1_7B |= {"num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Outcome:
    """Memory leaves out the runtime, which `check` adds and the simulation lacks."""

    estimate: float
    peaks: dict[str, float]  # by pass
    planned_sizes: sizing.PassSizes
    sizes: sizing.PassSizes
    seconds: Counter  # of an iteration, by kind, as if nothing overlapped
    traffic: Counter  # the seconds of memory traffic, by what it serves
    overlapped: float  # seconds in all

    @property
    def error(self):
        return self.estimate / max(self.peaks.values()) - 1

    @property
    def arithmetic_share(self):
        """Matrix products at the peak rate, against all of the time."""
        return self.seconds["arithmetic"] / self.overlapped

    @property
    def busy_share(self):
        """All kernels, against all of the time. In the rest, the GPU waits for a transfer."""
        return (self.seconds["arithmetic"] + self.seconds["memory traffic"]) / self.overlapped


def simulate(config_file, *flags, shape=QWEN_7B, memory=80 * GIB, stage=0):
    """Takes the flags of `fit`. The policy is a model of this `shape`."""
    config = AutoConfig.for_model(**shape)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        config.save_pretrained(folder)
        options = [f"--config={config_file}", f"--model.policy={folder}", "--trainer.accelerator=cpu", *flags]
        cli = ConfiguredRun("check", options)
        setup = Setup.of(cli.model, cli.datamodule, cli.trainer, Machine(memory))
        with fake_cluster(setup.dims, setup.ranks, stage * setup.ranks // setup.dims.pipeline_size) as dims:
            return _iteration(replace(setup, dims=dims, stage=stage), config, cli)


def _iteration(setup, config, cli):
    lora, epochs, sampling = cli.model.lora, cli.config.model.update_epochs, cli.datamodule.sampling
    kinds = {"actor": Actor} | ({"critic": Critic} if setup.critic else {})
    kinds |= {"reference": Actor} if setup.has_reference and not lora else {}
    networks = {name: probed(kind, config.model_type) for name, kind in kinds.items()}
    estimate, replicas = estimate_memory(setup), setup.ranks // setup.dims.replica_size
    with fake_tensors():
        optimizers = {name: _place(name, network, config, lora, setup) for name, network in networks.items()}
        held = {name: _held(network, optimizers[name]) for name, network in networks.items()}
        sizes = _size_passes([networks[name] for name in networks if optimizers[name]], setup, sum(held.values()))
        if setup.dims.pipeline_size > 1:  # the ranks would take the least of all stages'
            sizes = sizing.least_sizes([sizes, estimate.sizes])
        peaks, seconds, traffic, overlapped = {}, Counter(), Counter(), 0.0
        for name, network in networks.items():
            network.chunk_tokens, optimizer = sizes.logit_chunk_tokens, optimizers[name]
            is_reference_too = name == "actor" and bool(lora) and setup.has_reference
            options = {} if name == "critic" else {"temperature": sampling.temperature}
            as_sampler = {"truncation": sampling.truncation} if name == "actor" else {}
            passes = {"evaluating": (partial(_evaluate, **options, **as_sampler), 1, 1 + is_reference_too)}
            if optimizer:
                passes["updating"] = (partial(_update, optimizer, **options), setup.updates, epochs * setup.updates)
            for phase, (work, parts, times) in passes.items():
                micro_batches = _micro_batches(math.ceil(setup.responses / parts / replicas), setup, sizes)
                if setup.dims.pipeline_size > 1:  # enough for the peak; a stage alone says nothing of the time
                    del micro_batches[setup.dims.pipeline_size - setup.stage + 1 if phase == "updating" else 1 :]
                elif setup.policy.experts:  # likewise, as the clock knows nothing of links between nodes
                    del micro_batches[2 if phase == "updating" else 1 :]
                with FSDPMemTracker(network, optimizer) as tracker, Clock(setup.ranks) as clock:
                    work(network, micro_batches, tracker)
                peak = tracker.get_tracker_snapshot("peak")[setup.dims.device]["Total"]
                peaks[f"{phase} the {name}"] = peak + sum(held.values()) - held[name]
                seconds.update({kind: times * each for kind, each in clock.seconds.items()})
                traffic.update({kind: times * each for kind, each in clock.traffic.items()})
                overlapped += times * clock.overlapped
    estimated = sum(estimate_stage(setup, estimate.sizes).training.values()) - GPU_RUNTIME
    return Outcome(estimated, peaks, estimate.sizes, sizes, seconds, traffic, overlapped)


def _place(name, network, config, lora, setup):
    """Returns its optimizer, if it learns."""
    with_fake_weights(network, config, setup.dims, lora)
    if name == "reference":
        network.requires_grad_(False).place(setup.dims)
        return None
    if setup.gradient_checkpointing:
        network.checkpoint_activations()
    network.place(setup.dims)
    return adamw(network, 1e-6, (0.9, 0.999), 0.0)


def _held(network, optimizer):
    moments = [moment for state in optimizer.state.values() for moment in state.values()] if optimizer else []
    shards = [local(tensor.detach()) for tensor in (*network.parameters(), *moments)]
    return sum(shard.untyped_storage().nbytes() for shard in shards if shard.device == network.dims.device)


def _size_passes(trained, setup, held):
    with (
        patch.object(sizing, "free_bytes", return_value=setup.machine.gpu - GPU_RUNTIME - held),
        patch.object(sizing.ranks, "gather", lambda work: [work()]),
    ):
        return sizing.size_passes(
            trained, setup.gradient_checkpointing, setup.micro_batch_tokens, setup.logit_chunk_tokens
        )


def _micro_batches(rows, setup, sizes):
    def sequences(count):
        prompts = tuple((row // setup.samples_per_prompt,) * setup.prompt_tokens for row in range(count))
        return Sequences(prompts, ((1,) * setup.response_tokens,) * count, setup.response_tokens)

    most, budget = rows, sizes.micro_batch_tokens * setup.dims.sequence_size
    if setup.dims.pipeline_size > 1:
        budget = min(budget, sizing.tokens_to_fill_pipeline(sequences(rows).packed_tokens, setup.dims))
    while most > 1 and sequences(most).packed_tokens > budget:
        most -= 1
    return [sequences(min(most, rows - start)) for start in range(0, rows, most)]


class _Passes:
    def __init__(self, compute, micro_batches, tracker):
        self.compute, self.micro_batches, self.tracker, self.losses = compute, micro_batches, tracker, {}

    def run(self, dims):
        if dims.pipeline_size > 1:
            self.trace = CallTrace.of(lambda: self.compute(Sequences((), (), 1)))
            with self.trace.sharing_tied_heads():
                run_stages(self, len(self.micro_batches), dims)
            return
        for number in range(len(self.micro_batches)):
            self.forward(number, None)
            if torch.is_grad_enabled():
                self.backward(number)

    def slots(self, number):
        return self.trace.slots(self.micro_batches[number])

    def forward(self, number, relay):
        self.tracker.reset_mod_stats()  # it keeps the peak, but wants to be told of each new forward pass
        with pipeline_context(relay):
            result = self.compute(self.micro_batches[number])
        self.losses[number] = result if torch.is_grad_enabled() else None

    def backward(self, number):
        self.losses.pop(number).backward()


@torch.no_grad()
def _evaluate(network, micro_batches, tracker, **options):
    _Passes(partial(network, **options), micro_batches, tracker).run(network.dims)


def _update(optimizer, network, micro_batches, tracker, **options):
    _Passes(partial(loss_of, network, **options), micro_batches, tracker).run(network.dims)
    step(optimizer)
