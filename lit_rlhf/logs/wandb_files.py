"""The file in a run folder of Weights & Biases, run-ID.wandb: its own records, framed as in LevelDB's log."""

import struct
from collections.abc import Iterator, Sequence

from lit_rlhf.logs.json_files import parse
from lit_rlhf.logs.records import Source, from_rows

MARK = b":W&B"
_FILE_HEADER, _BLOCK = 7, 2**15
_FRAME = struct.Struct("<4xHB")  # behind a checksum, the length and the kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


def read_wandb_file(data: bytes, chosen: Sequence[str]) -> Source:
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    rows, notes, is_finished = [], [], False
    try:
        for record in map(Record.FromString, _records(data)):
            if items := record.history.item:
                row = {item.key or "/".join(item.nested_key): parse(item.value_json) for item in items}
                rows.append({"_step": record.history.step.num} | row)
            is_finished |= record.HasField("exit") and not record.exit.exit_code
    except DecodeError:
        notes.append("The file is damaged, and is read as far as it goes.")
    source = from_rows("a run of Weights & Biases", rows, chosen)
    source.notes, source.is_finished = notes, is_finished
    return source


def _records(data: bytes) -> Iterator[bytes]:
    """Up to one that is half written. One that does not fit its block goes on in the next."""
    at, pieces = _FILE_HEADER, list[bytes]()
    while True:
        if (room := -at % _BLOCK) < _FRAME.size:
            at += room
        if (start := at + _FRAME.size) > len(data):
            return
        length, kind = _FRAME.unpack_from(data, at)
        if (at := start + length) > len(data):
            return
        if kind in (_WHOLE, _FIRST):
            pieces.clear()
        pieces.append(data[start:at])
        if kind in (_WHOLE, _LAST):
            yield b"".join(pieces)
