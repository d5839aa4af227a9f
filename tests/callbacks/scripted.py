"""Drives a callback from made-up metrics: through its decisions alone, or in a module with one weight."""

from itertools import pairwise

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_rlhf.conditions import Reading
from tests.callbacks.plain import QUIET, events_in


def rows_of(columns):
    """{"a": [1, 2], "b": 0} gives two rows. `None` is left out."""
    count = max(len(column) for column in columns.values() if isinstance(column, list))
    lists = {name: column if isinstance(column, list) else [column] * count for name, column in columns.items()}
    return [{name: column[at] for name, column in lists.items() if column[at] is not None} for at in range(count)]


def trace(callback, attribute, rows):
    """The attribute after each row, and the steps of the events."""
    values, events = [], []
    for step, row in enumerate(rows, 1):
        decision = callback.decide(Reading(step, 0.0, row))
        events += [step] * bool(decision and decision.action)
        values.append(getattr(callback, attribute))
    return values, events


class Scripted(LightningModule):
    """Logs what `script` says for each step, of which `grad` is also its weight's gradient.

    Its `clock` is the step that its weights stem from. Keywords become attributes.
    """

    def __init__(self, script, validation=None, optimizer=torch.optim.SGD, **attributes):
        super().__init__()
        self.script, self.validation, self.optimizer = script, validation, optimizer
        self.clock = torch.nn.Parameter(torch.zeros(()), requires_grad=False)
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.clocks, self.weights, self.coefs = [], [], []  # as each step began
        vars(self).update(attributes)

    def training_step(self, _):
        self.clocks.append(int(self.clock))
        self.weights.append(self.weight.item())
        self.coefs.append(getattr(self, "kl_coef", None))
        self.clock.fill_(self.global_step + 1)
        row = self.script(self.global_step + 1)
        self.log_dict({name: float(value) for name, value in row.items()})
        return self.weight * row.get("grad", 1)

    def validation_step(self, _):
        self.log_dict(self.validation(self.global_step), batch_size=1)

    def configure_optimizers(self):
        return self.optimizer([p for p in self.parameters() if p.requires_grad], lr=1.0)

    @property
    def moves(self):
        """Under SGD, each step's gradient times its learning rate."""
        return [before - after for before, after in pairwise([*self.weights, self.weight.item()])]


def run(folder, module, callbacks, steps=20, ckpt_path=None, **options):
    """Returns the step that the final weights stem from."""
    defaults = {"max_epochs": 1, "default_root_dir": folder, "enable_checkpointing": False}
    trainer = Trainer(callbacks=callbacks, limit_val_batches=int(bool(module.validation)), **QUIET | defaults | options)
    trainer.fit(module, range(steps), range(1), ckpt_path=ckpt_path)
    return int(module.clock)


def play(folder, callbacks, columns, **attributes):
    """A step for each row. Returns the module."""
    rows = rows_of(columns)
    module = Scripted(lambda step: rows[step - 1], **attributes)
    run(folder, module, callbacks, len(rows))
    return module


def told(folder):
    """Each event's reason, by step."""
    events = events_in(folder, "warn", "adjust", "skip", "pause", "rollback", "stop")
    return [(event["step"], event["reason"]) for event in events]
