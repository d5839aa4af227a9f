"""What a Lightning user expects of any LightningModule, for each of ours, mostly under a plain Trainer."""

import inspect
import shutil
from functools import partial

import pytest
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer, seed_everything
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.connectors.data_connector import warning_cache
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lit_rlhf import RLHFModule, RLHFTrainer, SFTModule, UsageError
from lit_rlhf.algorithms.advantages import grpo
from lit_rlhf.callbacks import recommended
from lit_rlhf.tasks import TASKS
from tests.tasks.tasks import classes, rows
from tests.tiny import PROMPTS, ROOT, variety

pytestmark = pytest.mark.slow

every_task = pytest.mark.parametrize("task", TASKS)


def data(task):
    if task == "rl":
        return classes(task)[1](PROMPTS, PROMPTS, [variety], 4, max_new_tokens=4)
    return classes(task)[1](rows(task), rows(task, 5, seed=1), 4)


def rate(task, value=1e-3):
    return {"actor_lr" if task == "rl" else "lr": value}


def with_optimizers(task, configure):
    return type("Mine", (classes(task)[0],), {"configure_optimizers": configure})


@pytest.fixture
def run(tmp_path):
    def run(task, module, kind=Trainer, folder="run", ckpt_path=None, **options):
        seed_everything(0, verbose=False)
        usual = {"max_steps": 2, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = kind(**{"default_root_dir": tmp_path / folder} | usual | options)
        trainer.fit(module, datamodule=data(task), ckpt_path=ckpt_path)
        return trainer

    return run


@every_task
def test_a_subclasses_groups_keep_their_rates(run, tiny, task):
    def configure(self):
        first, *rest = self.parameters()
        self.before = first.detach().clone(), rest[-1].detach().clone()
        return SGD([{"params": [first], "lr": 0.0}, {"params": rest, "lr": 0.03}])

    trainer = run(task, module := with_optimizers(task, configure)(tiny()))
    first, *_, last = module.parameters()
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.0, 0.03]
    assert torch.equal(first, module.before[0]) and not torch.equal(last, module.before[1])


@every_task
@pytest.mark.parametrize(
    ("timing", "expected"), [({"interval": "step"}, 1 / 16), ({"interval": "step", "frequency": 2}, 1 / 4), ({}, 1 / 4)]
)
def test_a_scheduler_steps_by_iteration_or_by_epoch(run, tiny, task, timing, expected):
    def configure(self):
        optimizer = SGD(self.parameters(), 1e-3)
        return [optimizer], [{"scheduler": ExponentialLR(optimizer, 0.5)} | timing]

    trainer = run(task, with_optimizers(task, configure)(tiny()), max_steps=4, limit_train_batches=2)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-3 * expected)


def test_a_group_that_a_subclass_adds_to_our_optimizer_follows_the_schedule_in_proportion(run, tiny):
    def configure(self):
        (optimizer,) = SFTModule.configure_optimizers(self)
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop()], "lr": 0.1})
        return optimizer

    make = partial(with_optimizers("sft", configure), tiny(), lr=0.01, lr_warmup_iterations=9)
    path = run("sft", make()).checkpoint_callback.best_model_path
    trainer = run("sft", make(), ckpt_path=path, max_steps=4)
    assert [group["lr"] for group in trainer.optimizers[0].param_groups] == pytest.approx([0.004, 0.04])


def test_two_optimizers_on_one_network_share_one_clip(run, tiny):
    def configure(self):
        self.before = [each.detach().clone() for each in self.parameters()]
        return [SGD([each for each in self.parameters() if (each.dim() > 1) == is_matrix], 1.0) for is_matrix in (0, 1)]

    run("sft", module := with_optimizers("sft", configure)(tiny(), max_grad_norm=0.01), max_steps=1)
    moves = [(now - before).flatten() for now, before in zip(module.parameters(), module.before, strict=True)]
    assert float(torch.cat(moves).detach().norm()) == pytest.approx(0.01, rel=1e-3) and all(map(torch.any, moves))


def test_a_critic_without_an_optimizer_is_named(run, tiny):
    with pytest.raises(UsageError, match=r"no optimizer for the weights of self\.critic"):
        run("rl", with_optimizers("rl", lambda self: SGD(self.actor.parameters(), 0.1))(tiny()))


@every_task
def test_own_optimizer_and_scheduler_resume_exactly_from_a_run_folder(run, tiny, task):
    def configure(self):
        optimizer = Adam(self.parameters(), 1e-3)
        return [optimizer], [{"scheduler": OneCycleLR(optimizer, 1e-2, total_steps=9), "interval": "step"}]

    make = partial(with_optimizers(task, configure), tiny())
    run(task, straight := make(), RLHFTrainer, "straight", max_steps=4)
    run(task, make(), RLHFTrainer)
    run(task, resumed := make(), RLHFTrainer, ckpt_path="last", max_steps=4)
    torch.testing.assert_close(resumed.state_dict(), straight.state_dict(), atol=0, rtol=0)


@every_task
@pytest.mark.parametrize("kind", [Trainer, RLHFTrainer])
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_load_from_checkpoint_needs_only_the_path(run, tiny, task, kind, lora_rank):
    module = classes(task)[0](tiny(), lora_rank=lora_rank, **rate(task, 0.125))
    trainer = run(task, module, kind)
    path = trainer.checkpoint_callback.best_model_path if kind is Trainer else trainer.run_folder.checkpoints()[-1]

    again = type(module).load_from_checkpoint(path)
    assert again.hparams.items() >= rate(task, 0.125).items()
    torch.testing.assert_close(again.state_dict(), module.state_dict(), atol=0, rtol=0)
    assert run(task, again, folder="more").global_step == 2


def test_a_function_among_the_options_is_saved_by_its_import_path(run, tiny):
    run("rl", RLHFModule(tiny(), "grpo", advantage=grpo), RLHFTrainer)
    trainer = run("rl", RLHFModule(tiny(), "grpo", advantage=grpo), RLHFTrainer, ckpt_path="last", max_steps=3)
    assert RLHFModule.load_from_checkpoint(trainer.run_folder.checkpoints()[-1]).estimate_advantages.estimator is grpo


def test_a_checkpoint_of_format_1_loads_with_only_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "stored"))
    module = RLHFModule.load_from_checkpoint("run/checkpoints/step_000003", policy="model")
    torch.testing.assert_close(
        module.actor.lm.state_dict(), AutoModelForCausalLM.from_pretrained("run/policy").state_dict()
    )


@every_task
def test_a_loaded_model_is_trained_as_it_is_in_memory(run, tiny, scorer, task, tmp_path):
    kind = AutoModelForSequenceClassification if task == "reward" else AutoModelForCausalLM
    model = kind.from_pretrained(scorer if task == "reward" else tiny("llama"))
    frozen, other = model.get_input_embeddings().weight.requires_grad_(False).mul_(2), model.model.norm.weight
    before = frozen.clone(), other.detach().clone()

    module = classes(task)[0](model, tokenizer=AutoTokenizer.from_pretrained(scorer), **rate(task))
    path = run(task, module).checkpoint_callback.best_model_path
    module.save_policy(str(tmp_path / "out"))

    assert torch.equal(frozen, before[0]) and not torch.equal(other, before[1])
    torch.testing.assert_close(kind.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())
    torch.testing.assert_close(
        type(module).load_from_checkpoint(path).trained_network.lm.state_dict(), model.state_dict()
    )


def test_a_loaded_model_that_its_files_would_not_give_back_is_refused(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.__class__ = type("Changed", (type(model),), {})
    with pytest.raises(UsageError, match="The policy is a Changed"):
        SFTModule(model)
    with pytest.raises(UsageError, match="tokenizer goes with a policy that is loaded"):
        SFTModule(tiny(), tokenizer=AutoTokenizer.from_pretrained(tiny()))


def test_saving_does_not_replace_a_folder_of_other_files(tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UsageError, match="holds files but no model"):
        SFTModule(tiny()).save_policy(tmp_path)
    assert (tmp_path / "notes.txt").exists()


@every_task
@pytest.mark.parametrize("kind", [Trainer, RLHFTrainer])
def test_test_and_predict(run, tiny, task, kind):
    trainer = run(task, module := classes(task)[0](tiny(), **rate(task)), kind, callbacks=recommended())
    measure = "score" if task == "rl" else "loss"
    (validated,), (tested,) = (
        stage(module, datamodule=data(task), verbose=False) for stage in (trainer.validate, trainer.test)
    )
    predicted = [row for batch in trainer.predict(module, datamodule=data(task)) for row in batch]

    assert tested[f"test/{measure}"] == validated[f"val/{measure}"]
    if task == "rl":
        assert sum(row["score"] for row in predicted) / len(predicted) == pytest.approx(tested["test/score"])
    elif task == "sft":
        tokens = sum(len(row["completion"].split()) + 1 for row in rows(task, 5, seed=1))
        assert -sum(row["logprob"] for row in predicted) / tokens == pytest.approx(tested["test/loss"])
    else:
        assert sum(row["chosen"] > row["rejected"] for row in predicted) / 5 == pytest.approx(tested["test/accuracy"])


WORKING = [
    {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "precision": "bf16-mixed"},
    {"logger": True, "log_every_n_steps": 1, "callbacks": [LearningRateMonitor()], "enable_autolog_hparams": True},
    {"enable_progress_bar": True, "enable_model_summary": True, "enable_checkpointing": False, "profiler": "simple"},
    {"max_steps": -1, "max_epochs": 2, "min_epochs": 1, "min_steps": 1, "max_time": "00:01:00:00"}
    | {"limit_train_batches": 1, "reload_dataloaders_every_n_epochs": 1, "check_val_every_n_epoch": 2},
    {"val_check_interval": 1, "num_sanity_val_steps": 0, "limit_val_batches": 1, "limit_test_batches": 1}
    | {"limit_predict_batches": 1, "inference_mode": False, "use_distributed_sampler": False},
    {"benchmark": False, "deterministic": False, "detect_anomaly": True, "sync_batchnorm": True}
    | {"plugins": [TorchCheckpointIO()]},
    {"barebones": True, "enable_checkpointing": False},
    {"fast_dev_run": 2},
]
REFUSED = {
    "accumulate_grad_batches": ({"accumulate_grad_batches": 2}, "accumulate_grad_batches"),
    "gradient_clip_val": ({"gradient_clip_val": 1.0, "gradient_clip_algorithm": "norm"}, "gradient_clip_val"),
    "overfit_batches": ({"overfit_batches": 1}, "overfit_batches"),
    "precision": ({"precision": "64-true"}, "precision"),
}


def test_no_argument_of_the_trainer_is_left_untried():
    tried = {name for options in (*WORKING, *(options for options, _ in REFUSED.values())) for name in options}
    assert set(inspect.signature(Trainer).parameters) - tried == {"default_root_dir", "model_registry"}


@every_task
@pytest.mark.parametrize("options", WORKING, ids=lambda options: next(iter(options)))
def test_the_trainers_arguments_work(run, tiny, task, options):
    trainer = run(task, module := classes(task)[0](tiny(), **rate(task)), **options)
    start = AutoModelForCausalLM.from_pretrained(tiny()).get_input_embeddings().weight
    assert trainer.global_step == 2 and not torch.equal(module.trained_network.lm.get_input_embeddings().weight, start)


@every_task
@pytest.mark.parametrize(("options", "name"), REFUSED.values(), ids=REFUSED)
def test_the_others_are_refused_by_name(run, tiny, task, options, name):
    with pytest.raises((UsageError, MisconfigurationException), match=name):
        run(task, classes(task)[0](tiny()), **options)


def test_a_subclass_with_its_own_arguments_attributes_and_passes(run, tiny):
    class Mine(RLHFModule):
        def __init__(self, policy, actor_lr=1e-3):
            super().__init__(policy, "grpo", actor_lr=actor_lr, micro_batch_tokens=16)
            self.teacher = self.network = torch.nn.Identity()

        def training_step(self, rollout, batch_idx):
            ids = self.teacher(self.network(torch.tensor([[3, 4, 5]])))
            self.manual_backward(self.actor.lm(ids, labels=ids).loss)
            super().training_step(rollout, batch_idx)

    trainer = run("rl", Mine(tiny("llama"), 0.01), RLHFTrainer)
    assert Mine.load_from_checkpoint(trainer.run_folder.checkpoints()[-1]).peak_lrs == {"actor": 0.01}


def test_a_test_between_two_fits_keeps_the_place_in_the_data(run, tiny):
    trainer = run("sft", module := SFTModule(tiny()), max_steps=1)
    trainer.test(module, datamodule=trainer.datamodule, verbose=False)
    assert trainer.datamodule.train_batches.offset == 4


def test_what_the_modules_cannot_take_is_named(tiny):
    with pytest.raises(UsageError, match="teacher must be a name or a folder"):
        RLHFModule(tiny(), teacher=AutoModelForCausalLM.from_pretrained(tiny()))
    with pytest.raises(UsageError, match="from a DemonstrationDataModule"):
        Trainer(barebones=True, max_steps=1).fit(SFTModule(tiny()), torch.utils.data.DataLoader(rows("sft")))
    with pytest.raises(UsageError, match="from a DemonstrationDataModule"):
        Trainer(barebones=True).validate(SFTModule(tiny()), torch.utils.data.DataLoader(rows("sft")))


def test_lightning_does_not_warn_of_the_modules_hooks(run, tiny, recwarn):
    warning_cache.clear()  # it warns once in a process
    run("sft", SFTModule(tiny()), max_steps=1)
    assert not [each for each in recwarn if "You have overridden" in str(each.message)]
