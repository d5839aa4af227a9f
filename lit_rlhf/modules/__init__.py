"""The LightningModules: a base that knows no algorithm, and a file for each task."""
