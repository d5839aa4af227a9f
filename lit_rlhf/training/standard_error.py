"""The standard error of a mean score. Responses to one prompt are alike, so a prompt gives one value."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean, stdev

from lit_rlhf.rollout import Prompt

_ROW_NAMES = ("extra_info", "index", "idx", "id", "uid")  # columns in which the copies of a problem differ


def identity(prompt: Prompt) -> int:
    """The same for copies of one problem, of which DAPO's files hold 32 or 100."""
    columns = {name: value for name, value in prompt.columns.items() if name not in _ROW_NAMES}
    return hash(repr((prompt.content, prompt.ground_truth, columns, [image.path for image in prompt.images])))


def standard_error(rows: Iterable[tuple[int, float]]) -> float:
    """Each row is a prompt's identity and its value, or NaN."""
    copies = defaultdict(list)
    for prompt, value in rows:
        if math.isfinite(value):
            copies[prompt].append(value)
    # Where all rows are one prompt, as with an environment that sets the task, each row is a problem.
    values = next(iter(copies.values())) if len(copies) == 1 else list(map(fmean, copies.values()))
    return stdev(values) / math.sqrt(len(values)) if values[1:] else 0.0
