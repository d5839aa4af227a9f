"""The parts of an iteration: the runner and its micro-batches, advantages, optimizers and metrics."""
