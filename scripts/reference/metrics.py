"""What each logged metric means. tests/test_reference.py holds this table to what runs log.

A key lists names, separated by spaces. A word in capitals stands for any name.
"""

METRICS = {
    "KL divergence": {
        "kl/ref": "KL from the policy to the reference (k1). It grows in a healthy run.",
        "kl/step": "KL between the policy before and during this iteration's updates (k3), which others call "
        "approx_kl. It is the mean over all mini-batches but the first. After a single update it is measured on an "
        "eighth of the responses.",
        "kl/engine": "KL between sampler and trainer (k3): the training-inference mismatch. It should be near 0.",
        "kl/engine_limit": "The kl/engine above which nothing is learnt from this batch.",
        "kl/noise": "In half precision, the last kl/engine that rounding alone explains. It is the floor of kl/step.",
        "kl/anchor": "KL to earlier weights, while `Leash` anchors the policy to them.",
        "kl/teacher": "KL to the teacher (k1), over the batch's tokens.",
        "kl/coef": "The KL coefficient that this iteration used.",
        "kl/share": "The KL penalty's size relative to the scores if it is in the reward, else to the advantages.",
        "kl/weight": "The KL coefficient over the standard deviation of what it pulls against, so that it compares "
        "across algorithms and rewards.",
    },
    "Rewards": {
        "reward/score reward/std": "The scores' mean and standard deviation, before any KL penalty, clipping or "
        "normalising.",
        "reward/score_stderr": "The standard error of that mean, over prompts.",
        "task/score task/score_stderr task/levels": "In a run with penalties or bonuses, the mean score without them, "
        "its standard error, and how many distinct values it had.",
        "reward/NAME": "One reward's mean, before its weight.",
        "reward/NAME_OUTCOME": "How many responses were `wrong`, `unparsed`, `timeout`, `crashed`, `invalid` or "
        "`abstained` under that reward.",
        "reward/NAME_KEY": "The mean of another number that a reward function returned in its dict.",
        "reward/flat_groups": "The fraction of groups whose scores are all equal, so that their advantages are 0. "
        "TRL calls it frac_reward_zero_std.",
        "reward/levels": "How many distinct scores there were.",
        "reward/unscored": "How many responses had no score.",
        "reward/ground_truths": "The fraction of responses whose prompt has a ground truth.",
    },
    "Responses and sampling": {
        "response/count": "The number of responses.",
        "response/length": "The mean number of tokens that the policy wrote, with the stop token.",
        "response/truncated": "The fraction of responses that hit `max_new_tokens`.",
        "response/unanswered": "The fraction in which no grader could parse an answer.",
        "response/distinct_2": "Diversity: distinct token bigrams over all bigrams of the batch.",
        "response/turns response/tool_tokens": "With tools or an agent, a response's mean number of turns, and of "
        "tokens that were added to it.",
        "tools/calls tools/NAME_calls": "Calls per response, of all tools and of each.",
        "tools/error_fraction tools/malformed_fraction tools/timeout_fraction": "The fraction of calls that failed in "
        "any way, and in these two. An `openai` agent runs its own tools, so their errors are not seen.",
        "tools/seconds tools/max_seconds": "The mean and the longest time of a call.",
        "sampling/staleness sampling/max_staleness": "In an asynchronous run, the iterations by which the sampling "
        "weights lag, on average and at most.",
        "sampling/rounds sampling/flat_groups_left": "Under dynamic sampling, the rounds of sampling, and the fraction "
        "of the groups trained on that still had equal scores.",
    },
    "Actor and critic": {
        "actor/entropy": "The entropy of the policy that sampled.",
        "actor/advantage_std": "The standard deviation of the advantages, over tokens.",
        "actor/pg_loss actor/kl_loss actor/entropy_loss actor/leash_loss critic/loss": "The terms of the losses, with "
        "their coefficients.",
        "actor/clip_fraction critic/clip_fraction": "The fraction of tokens that were clipped.",
        "actor/dropped_fraction": "The fraction of tokens that the rollout correction rejected, where it can reject.",
        "actor/grad_norm critic/grad_norm": "The gradient norm, before any clipping.",
        "actor/lr critic/lr": "The learning rate, with the schedule and the callbacks' factors.",
        "actor/held": "1 in an iteration whose updates were paused because the reward was broken.",
        "critic/explained_variance": "1 for a perfect critic, and 0 for one that knows nothing.",
    },
    "Mixtures of experts": {
        "experts/max_load": "The busiest expert's tokens over the mean expert's, averaged over the layers, so 1 is an "
        "even load. Like the others here, it counts the response tokens of the policy's updates.",
        "experts/max_rank_load": "Under expert parallel, the same for the busiest rank's experts together. The other "
        "ranks wait for that one.",
        "experts/idle_fraction": "The fraction of all layers' experts that got no token.",
        "experts/overruled_fraction": "The fraction of the choices of an expert in which routing replay overruled the "
        "router.",
    },
    "Validation": {
        "val/score": "mean@k: the mean over the validation prompts of each one's mean score.",
        "val/pass@K": "With K > 1 responses to a prompt, the fraction of prompts for which one reached "
        "`data.val_pass_score`.",
        "val/SOURCE/score val/SOURCE/pass@K": "The same for each `data_source`, if there are several. Prompts without "
        "one are `other`.",
        "val/score_stderr val/pass@K_stderr val/SOURCE/score_stderr val/SOURCE/pass@K_stderr": "Their standard errors, "
        "over prompts. Copies of a prompt, as in DAPO's AIME file, count once.",
        "val/length val/truncated val/unscored": "The mean number of tokens that the policy wrote, and the fractions "
        "of responses that hit the limit or got no score.",
        "val/NAME_KEY": "The mean of another number that a reward function returned in its dict.",
        "val/teacher_kl": "KL to the teacher (k1), as a mean over responses.",
    },
    "Time and memory": {
        "time/weight_sync time/sampling time/scoring time/evaluating time/updating": "Seconds in each phase. "
        "Evaluating is the forward passes for old and reference log-probs and for values.",
        "time/tokenising": "Seconds spent tokenising, in SFT, reward models and DPO.",
        "time/iteration": "The sum of the phases, which leaves out validation, checkpoints and snapshots.",
        "time/tokens_per_second": "The tokens that the policy wrote, over time/iteration. In SFT, reward models and "
        "DPO, all of a batch's tokens count.",
        "time/peak_memory_gib": "The most that a rank has held so far. On a GPU that is torch's tensors, with vLLM's "
        "only while it is awake, and on a CPU the resident memory.",
        "time/mfu": "Model FLOPs utilisation in evaluating and updating, without recomputation, on a GPU whose peak "
        "Lightning knows.",
    },
    "SFT, reward models and DPO": {
        "train/loss val/loss": "The whole loss: a mean over the trained tokens in SFT, and else over the pairs.",
        "train/grad_norm train/lr": "The gradient norm before any clipping, and the learning rate.",
        "train/entropy val/entropy": "In SFT, the entropy at the trained tokens.",
        "train/chosen_reward train/rejected_reward train/margin val/chosen_reward val/rejected_reward val/margin": (
            "The mean rewards, and their difference. DPO's reward is β times the log-ratio to the reference."
        ),
        "train/accuracy val/accuracy": "The fraction of pairs whose chosen side has the higher reward. A tie is half.",
        "train/sft_loss val/sft_loss": "In DPO, the chosen responses' cross-entropy, without its coefficient.",
        "train/chosen_log_ratio val/chosen_log_ratio": "In DPO, their log-ratio to the reference, in nats per token.",
    },
}
