#!/usr/bin/env bash
# From distilgpt2 to a model that writes kind reviews: SFT, a reward model and PPO, with DPO beside it.
# Run it from the root of a clone: bash examples/whole_job/run.sh [FOLDER]
set -euo pipefail
out=${1:-runs/whole_job}
here=examples/whole_job
guarded=(--config callbacks/recommended.yaml --trainer.enable_checkpointing false)
pairs=(--model.policy "$out/sft/policy" --data.train_files "$out/pairs_train.jsonl" --data.val_files "$out/pairs_val.jsonl")

lit-rlhf fit --config configs/sft.yaml "${guarded[@]}" --trainer.default_root_dir "$out/sft"

python $here/pairs.py "$out/sft/policy" configs/prompts/reviews_train.jsonl 4 "$out/pairs_train.jsonl"
python $here/pairs.py "$out/sft/policy" configs/prompts/reviews_val.jsonl 12 "$out/pairs_val.jsonl"

lit-rlhf fit --config configs/reward.yaml "${guarded[@]}" "${pairs[@]}" --trainer.default_root_dir "$out/reward"

lit-rlhf fit --config $here/ppo.yaml "${guarded[@]}" --trainer.default_root_dir "$out/ppo" \
  --model.policy "$out/sft/policy" --model.critic "$out/reward/reward_model" \
  --data.rewards classifier --data.rewards.model "$out/reward/reward_model"

lit-rlhf fit --config configs/dpo.yaml "${guarded[@]}" "${pairs[@]}" --trainer.default_root_dir "$out/dpo"

for result in ppo dpo; do
  lit-rlhf compare "$out/sft" "$out/$result" --config $here/compare.yaml --output "$out/$result.html"
done
