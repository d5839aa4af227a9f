"""What would fail on a GPU alone: a tensor that is left on the CPU."""

from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from lit_rlhf.algorithms.losses import POLICY_LOSSES
from lit_rlhf.algorithms.objective import Objective
from lit_rlhf.models.actor import Actor, Unadapted
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.layout import Sequences
from lit_rlhf.models.lora import Lora
from lit_rlhf.parallel.dims import ParallelDims
from lit_rlhf.training.optimizers import adamw
from lit_rlhf.truncation import TopKTopP
from tests.cluster.device import NAME, fake_cluster, fake_tensors, in_own_process
from tests.cluster.networks import loss_of, probed, step, with_fake_weights

pytestmark = pytest.mark.slow

DIMS = {"alone": ParallelDims(), "sharded": ParallelDims(dtype=torch.bfloat16, is_sharded=True)}
NETWORKS = {"actor": (Actor, None), "critic": (Critic, None), "lora": (Actor, Lora(2, 4.0))}
SEQUENCES = Sequences(((1, 2, 3), (1, 2, 3), (4,)), ((5, 6), (7, 8, 9), (3,)), 3)
EMPTY = Sequences((), (), 3)


def train(network):
    optimizer = adamw(network, 1e-3, (0.9, 0.999), 0.0)
    for sequences in (SEQUENCES, EMPTY):
        loss_of(network, sequences).backward()
    network.packing = replace(network.packing, longest=0)  # padded rows
    loss_of(network, SEQUENCES).backward()
    devices = {weight.grad.device.type for weight in network.parameters() if weight.requires_grad}
    step(optimizer)
    return devices


def score(actor):
    """With an exact KL, top-p and top-k, and each policy loss."""
    devices = set()
    for name in POLICY_LOSSES:
        with torch.no_grad():
            reference = Unadapted(actor)(SEQUENCES, 0.7, lend_logits=True)
        stats = actor(SEQUENCES, 0.7, reference, TopKTopP(0.9, 5))
        old = stats.sampler_logprobs.detach()
        loss = Objective(name)(stats.logprobs, old, old, kl_penalty=stats.exact_kl)
        loss.value.backward()
        devices |= {each.device.type for each in (*stats, *loss.metrics.values())}
    return devices


def plant_in_the_model(actor):
    actor.backbone.rotary_emb.register_forward_hook(lambda *_: (torch.ones(1, 1, 16),) * 2)
    return nullcontext()


def plant_in_the_layout(actor):
    return patch.object(Sequences, "targets", lambda self, device: torch.zeros(6, dtype=torch.long))


def plant_in_the_loss(actor):
    share = Objective.share
    return patch.object(Objective, "share", lambda self, mask, **options: share(self, mask.cpu(), **options))


PLANTS = (plant_in_the_model, plant_in_the_layout, plant_in_the_loss)


def attempt(dims, name, work, plant=nullcontext):
    """The devices of the results, or the error."""
    kind, lora = NETWORKS[name]
    network = probed(kind, "llama")
    with fake_cluster(DIMS[dims], 2 if DIMS[dims].is_sharded else 1) as placed, fake_tensors():
        with_fake_weights(network, network.transformer.config, placed, lora).place(placed)
        try:
            with plant(network):
                return work(network)
        except Exception as error:
            return repr(error)


def attempts():
    results = {(dims, name): attempt(dims, name, train) for dims in DIMS for name in NETWORKS}
    results |= {(dims, "scores"): attempt(dims, "lora", score) for dims in DIMS}
    return results | {plant.__name__: attempt("alone", "actor", train, plant) for plant in PLANTS}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return in_own_process(attempts, tmp_path_factory.mktemp("device"))


@pytest.mark.parametrize("dims", DIMS)
@pytest.mark.parametrize("name", [*NETWORKS, "scores"])
def test_no_tensor_is_left_on_the_cpu(results, dims, name):
    assert results[dims, name] == {NAME}


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_one_is_caught(results, plant):
    error = results[plant.__name__]
    assert "device" in error.lower() and "cpu" in error and NAME in error
