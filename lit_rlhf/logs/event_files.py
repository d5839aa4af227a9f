"""TensorBoard's event files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.logs.records import MAX_STEP, Metrics, Record, Source

MARK = b"brain.Event"  # in the first record
_LENGTH, _CHECKSUM = struct.Struct("<Q"), 4
_PACKED = {1: "<f", 2: "<d"}  # by TensorFlow's number of the type


def read_event_file(data: bytes, path: Path) -> Source:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto.event_pb2 import Event
    except ModuleNotFoundError as error:
        raise UsageError(f"{path} is an event file. To read it, run: pip install tensorboard") from error

    source, step, metrics = Source("TensorBoard's events", []), -1, Metrics()
    try:
        for event in map(Event.FromString, _records(data)):
            for value in event.summary.value:
                if (number := value.simple_value or _scalar(value)) is None:
                    continue
                tag = value.tag
                if event.step != step or tag in metrics:  # each scalar is an event of its own
                    step, metrics = event.step, {}
                    source.records += [Record(step, metrics)] * (0 <= step < MAX_STEP)
                metrics[tag] = number
    except DecodeError:
        source.notes.append("The file is damaged, and is read as far as it goes.")
    return source


def _records(data: bytes) -> Iterator[bytes]:
    """Up to one that is half written. TensorBoard's own reader checks sums in Python, which takes minutes."""
    at, size, header = 0, len(data), _LENGTH.size + _CHECKSUM
    while (start := at + header) <= size:
        end = start + _LENGTH.unpack_from(data, at)[0]
        if (at := end + _CHECKSUM) <= size:
            yield data[start:end]


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor
    if tensor.tensor_shape.dim or (packing := _PACKED.get(tensor.dtype)) is None:
        return None
    if len(tensor.tensor_content) == struct.calcsize(packing):
        return float(struct.unpack(packing, tensor.tensor_content)[0])
    return next(iter([*tensor.float_val, *tensor.double_val]), None)
