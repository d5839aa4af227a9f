"""Why an alarm went off: the policy, the prompts or the reward. A live run finds out by experiment."""
