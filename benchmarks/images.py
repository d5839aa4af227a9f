"""This project and TRL in turn on the example that counts circles. No picture comes twice.

python -m benchmarks.images [--device cuda]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.runs import ROOT, fit, run
from benchmarks.speed import beside_trl


def compare(folder: Path, arguments: argparse.Namespace) -> None:
    run([sys.executable, "examples/shapes/shapes.py", folder])
    config = yaml.safe_load((ROOT / "examples/shapes/grpo.yaml").read_text())
    config["model"] |= {"kl_coef": 0.01}
    config["data"] |= {"train_files": str(folder / "train.jsonl"), "val_files": None, "shuffle": False}
    config["data"] |= {"prompts_per_iteration": 2, "samples_per_prompt": 8}
    config["trainer"] = {"max_steps": arguments.iterations, "precision": arguments.precision}
    (file := folder / "config.yaml").write_text(yaml.safe_dump(config))
    flags = ["--data.engine=TorchEngine", "--trainer.enable_checkpointing=false"]
    beside_trl(fit(str(file), *flags, device=arguments.device), config, arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--iterations", type=int, default=4)
    parser.add_argument("--trl_micro_batches", type=int, nargs="*", default=[8], help="responses; each is tried")
    given = parser.parse_args()
    given.precision = "32-true" if given.device == "cpu" else "bf16-mixed"
    with tempfile.TemporaryDirectory() as name:
        compare(Path(name), given)
