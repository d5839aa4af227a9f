"""Whether the callbacks save runs. docs/study.md has the method and the results."""
