"""Reads torch's distributed checkpoints without running code from them, and finds damage in them."""

import io
import math
import pickle
import zipfile
from pathlib import Path, PurePath
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import Metadata, StorageMeta, TensorProperties, TensorStorageMetadata

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.parallel import ranks

INDEX_FILE = ".metadata"
_RECORDS = "Metadata MetadataIndex StorageMeta TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata"
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": {*_RECORDS.split(), "TensorProperties", "_MEM_FORMAT_ENCODING"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
}


class _Properties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5])  # torch 2.16 adds strides, which an older one could not unpack


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePath  # where it was saved
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return _Properties if name == "TensorProperties" else super().find_class(module, name)


class TensorReader(FileSystemReader):
    """torch's own reader unpickles the index, and any entry that is no tensor."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        folder = Path(self.path)
        try:
            metadata = _RecordsOnly(io.BytesIO((folder / INDEX_FILE).read_bytes())).load()
            for index, place in metadata.storage_data.items():
                if PurePath(place.relative_path).name != place.relative_path or place.transform_descriptors:
                    raise ValueError(f"{index.fqn} lies outside it, or is compressed")
            starts = {(place.relative_path, place.offset) for place in metadata.storage_data.values() if place.length}
            if len(starts) < len(metadata.storage_data):
                raise ValueError("two entries share a place")
            entries = metadata.state_dict_metadata.items()
            tensors = {name: entry for name, entry in entries if isinstance(entry, TensorStorageMetadata)}
            for name, entry in tensors.items():
                if not isinstance(entry.properties.dtype, torch.dtype) or not _is_covered(entry):
                    raise ValueError(f"the parts of {name} do not make up the whole")
            places = {index: place for index, place in metadata.storage_data.items() if index.fqn in tensors}
            return Metadata(dict(tensors), metadata.planner_data, places, StorageMeta(load_id=self.load_id))
        except Exception as error:  # a damaged pickle raises almost anything
            raise UsageError(f"The checkpoint {folder} has a damaged index: {first_line(error)}") from error

    def entries(self) -> dict[str, TensorStorageMetadata]:
        return self.read_metadata().state_dict_metadata  # type: ignore[return-value]

    def verify(self) -> None:
        """Compare each tensor with its checksum, which torch writes but never reads. The ranks share the work."""

        def verify_share() -> None:
            for index, place in ranks.own_share(list(self.read_metadata().storage_data.items())):
                self._verify(index, place)

        ranks.gather(verify_share)

    def _verify(self, index: Any, place: Any) -> None:
        try:
            path = Path(self.path) / place.relative_path
            with path.open("rb") as file:
                file.seek(place.offset)
                require_intact(io.BytesIO(file.read(min(place.length, path.stat().st_size))))
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"The checkpoint {self.path} is damaged at {index.fqn}: {first_line(error)}") from error


def _is_covered(entry: TensorStorageMetadata) -> bool:
    """torch would leave what no part covers as it was, without a word."""
    edges = (edge for chunk in entry.chunks for edge in zip(chunk.offsets, chunk.sizes, entry.size, strict=True))
    is_inside = all(0 <= start <= start + length <= size for start, length, size in edges)
    return is_inside and sum(math.prod(chunk.sizes) for chunk in entry.chunks) == math.prod(entry.size)


def require_intact(saved: BinaryIO | Path) -> None:
    """Raise `ValueError` unless this is what `torch.save` wrote."""
    try:
        with zipfile.ZipFile(saved) as archive:
            # torch compresses nothing, and a small file that is compressed may unpack to any size.
            is_stored = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
            is_intact = is_stored and archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError):
        is_intact = False
    if not is_intact:
        raise ValueError("it is cut short, or differs from its checksum")
