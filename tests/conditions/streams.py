"""Feeds a condition. A value is the metric `m`, or a whole row."""

from lit_rlhf.conditions import Reading


def reasons(condition, values, first=1):
    """By step, what it says where it fires."""
    rows = [value if isinstance(value, dict) else {"m": value} for value in values]
    readings = [Reading(step, (step - first) / len(rows), row) for step, row in enumerate(rows, first)]
    return {reading.step: reason for reading in readings if (reason := condition.update(reading))}


def firings(condition, values, first=1):
    return list(reasons(condition, values, first))


def fires_last(condition, values):
    return len(values) in reasons(condition, values)
