import sys
from dataclasses import replace

import pytest
import torch

from lit_rlhf.models.layout import Sequences, packed, padded

CPU = torch.device("cpu")
FIRST, SECOND = (1, 2, 3), (4,)
ROWS = Sequences((FIRST, FIRST, FIRST, FIRST, SECOND), ((5, 6, 7), (8,), (), (9, 10), (11, 12)), width=3)


def as_tensors(rows):
    return replace(rows, responses=tuple(torch.tensor(response, dtype=torch.long) for response in rows.responses))


@pytest.mark.parametrize("rows", [ROWS, as_tensors(ROWS)])
def test_where_tokens_lie_and_are_read(rows):
    one, many = packed(rows, CPU, torch.float32), padded(rows, CPU)

    assert one.inputs["input_ids"].tolist() == [[1, 2, 3, 5, 6, 9, 4, 11]]
    assert one.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 3, 0, 1]]
    assert one.read_at.tolist() == [2, 3, 4, 2, 2, 5, 6, 7]
    assert many.inputs["input_ids"][[0, 1, 4]].tolist() == [[1, 2, 3, 5, 6], [1, 2, 3, 0, 0], [4, 11, 0, 0, 0]]
    assert many.read_at.tolist() == [2, 3, 4, 7, 17, 18, 20, 21]
    assert rows.pad(rows.targets(CPU)).tolist() == [[5, 6, 7], [8, 0, 0], [0, 0, 0], [9, 10, 0], [11, 12, 0]]
    assert (rows.packed_tokens, rows.longest) == (12, 6)


def test_python_does_no_more_for_long_responses_than_for_short_ones():
    def lines_run(length):
        rows, lines = as_tensors(Sequences(((1,) * length,) * 4, ((2,) * length,) * 4, length)), []

        def count(frame, event, _):
            lines.append(event)
            return count

        before = sys.gettrace()
        sys.settrace(count)
        try:
            packed(rows, CPU, torch.float32), padded(rows, CPU), rows.pad(rows.targets(CPU))
        finally:
            sys.settrace(before)
        return len(lines)

    assert lines_run(500) < lines_run(5) + 500
