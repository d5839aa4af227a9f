"""The real actor and critic with fake weights, and their passes."""

import tempfile
from copy import deepcopy
from functools import cache

import torch
from transformers import AutoModel, AutoModelForCausalLM

from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.algorithms.losses import value_loss
from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.norms import fuse_norms
from lit_rlhf.parallel.gradients import clip_gradients, gradient_norm
from tests.tiny import build_model


def probed(kind, architecture):
    """The probes need numbers, so they run on a tiny model of this architecture. Call it outside fake mode."""
    return deepcopy(_probed(kind, architecture))


@cache
def _probed(kind, architecture):
    with tempfile.TemporaryDirectory() as folder:
        return kind(ModelSource(build_model(folder, architecture)))


def with_fake_weights(network, config, dims, lora=None):
    """Puts a model of this config in the tiny one's place, on the device, as loading does. Call it in fake mode."""
    options = {"attn_implementation": network.transformer.config._attn_implementation, "dtype": torch.float32}
    with dims.device:
        if isinstance(network, Actor):
            network.lm = AutoModelForCausalLM.from_config(deepcopy(config), **options)
        else:
            network.backbone = AutoModel.from_config(deepcopy(config), **options)
            network.head = torch.nn.Linear(config.hidden_size, 1)
        if lora:
            lora.attach(network.transformer)
    if dims.is_sharded:
        fuse_norms(network.transformer)
    return network.train()


def loss_of(network, sequences, temperature=1.0):
    """PPO's, with a KL penalty and an entropy bonus. What a rollout would give is made up."""
    objective, device = Objective(), network.dims.device
    old = torch.zeros(len(sequences.responses), sequences.width, device=device)
    mask = torch.ones_like(old, dtype=torch.bool)
    if isinstance(network, Critic):
        return value_loss(network(sequences), old, old, 0.2, objective.share(mask)).value
    objective.add_term("entropy", lambda tokens: -0.01 * tokens.entropy)
    now = network(sequences, temperature)
    penalty = KLPenalty.choose(None, "loss")(now.logprobs, old, old)
    return objective(now.logprobs, old, old, mask, entropy=now.entropy, kl_penalty=penalty).value


def step(optimizer):
    clip_gradients(optimizer, 1.0, gradient_norm(optimizer))
    optimizer.step()
    optimizer.zero_grad()
