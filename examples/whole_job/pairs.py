"""Makes preference pairs: a model's own samples, ranked by the SST-2 classifier.

python examples/whole_job/pairs.py MODEL PROMPTS.jsonl SAMPLES_PER_ROW PAIRS.jsonl
"""

import json
import sys
from pathlib import Path

from lightning.pytorch import Trainer

from lit_rlhf import RLHFModule, RolloutDataModule
from lit_rlhf.rewards import ClassifierReward

CLEAR = 0.5  # by which the probabilities of POSITIVE must differ

model, prompts, samples, output = sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
ranker = ClassifierReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE")
data = RolloutDataModule(
    test_files=prompts, rewards=[ranker], prompts_per_iteration=192, max_new_tokens=20, val_samples_per_prompt=samples
)
batches = Trainer(logger=False, enable_progress_bar=False).predict(RLHFModule(model), datamodule=data)
rows, pairs = [row for batch in batches for row in batch], []
for first, second in zip(rows[::2], rows[1::2], strict=True):  # neighbours answer the same prompt
    worse, better = sorted((first, second), key=lambda row: row["score"])
    if better["score"] - worse["score"] > CLEAR:
        pairs.append({"prompt": better["prompt"], "chosen": better["response"], "rejected": worse["response"]})
output.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
print(f"{len(pairs)} of {len(rows) // 2} pairs are clearly ranked, and are in {output}.")
