"""What recommended.yaml costs the GRPO workload with no alarm: python -m benchmarks.guard_cost train.jsonl

Two runs differ by more than 1% anyway, so Lightning's profiler times the callbacks' hooks within one.
"""

import argparse
import tempfile
from collections import Counter

from lit_rlhf.callbacks import StabilityCallback
from lit_rlhf.cli.configured import ConfiguredRun
from lit_rlhf.history.reading import finite_values
from lit_rlhf.history.run import read_run

ONCE = ("setup", "on_fit_start", "on_sanity_check_start", "on_train_start", "on_train_end", "teardown")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.guard_cost", description=__doc__)
    parser.add_argument("questions", help="GSM8K's train.jsonl")
    parser.add_argument("--iterations", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--config=benchmarks/grpo.yaml", "--config=callbacks/recommended.yaml", "--trainer.profiler=simple"]
        flags += [f"--data.train_files={options.questions}", f"--trainer.max_steps={options.iterations}"]
        configured = ConfiguredRun("fit", [*flags, f"--trainer.default_root_dir={folder}"])
        trainer = configured.trainer
        trainer.fit(configured.model, datamodule=configured.datamodule)
        run = read_run(trainer.run_folder.path)

    guards = {
        f"[Callback]{each.state_key}": each.name for each in trainer.callbacks if isinstance(each, StabilityCallback)
    }
    seconds: Counter[str] = Counter()
    for action, durations in trainer.profiler.recorded_durations.items():
        owner, _, hook = action.rpartition(".")
        if owner in guards:
            seconds["once" if hook in ONCE else guards[owner]] += sum(durations)
    once, training = seconds.pop("once"), sum(finite_values(run.history, "time/iteration"))
    print(f"{options.iterations} iterations took {training:.1f} s, with {len(run.events)} events")
    for name, spent in (*seconds.most_common(), ("all guards", seconds.total())):
        print(f"{name}: {spent:.3f} s, or {spent / training:.2%}")
    print(f"once, at the start and the end: {once:.2f} s")


if __name__ == "__main__":
    main()
