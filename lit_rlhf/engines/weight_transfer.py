"""Two ways for the policy's weights to reach vLLM servers. Rank 0 sends; the others only help to gather."""

import shutil
import socket
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError

from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.engines.threads import concurrently
from lit_rlhf.engines.vllm_options import forget_import_errors
from lit_rlhf.errors import EngineError, first_line
from lit_rlhf.host import NamedWeights, Weights
from lit_rlhf.models.folders import write_tensors
from lit_rlhf.models.weights import cast, read_on_rank_zero

BUCKET_BYTES = 2**28  # of one broadcast. A server needs room for two, beside its KV cache


class FolderTransfer:
    """Writes safetensors files to a folder that the servers can read, and has them reload from it."""

    def __init__(self, servers: Sequence[ServerClient], dtype: torch.dtype, parent: str | None) -> None:
        self.servers, self.dtype, self.parent = servers, dtype, parent

    def send(self, weights: Weights) -> None:
        read_on_rank_zero(cast(weights, self.dtype), self._write_and_reload)

    def close(self) -> None:
        pass

    def _write_and_reload(self, stream: NamedWeights) -> None:
        with shared_folder(self.parent, partial(write_tensors, stream)) as folder:
            for server in self.servers:
                self._reload(server, folder)

    def _reload(self, server: ServerClient, folder: Path) -> None:
        with _paused(server):
            try:
                call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
                server.post("/collective_rpc", call, retry=False)
            except EngineError as error:
                advice = f"Restart it, as a failed reload leaves it broken. It must be able to read {folder.parent}."
                raise EngineError(f"{error} {advice}") from error


class NCCLTransfer:
    """Broadcasts from rank 0's GPU to all the servers' at once, with vLLM's own weight transfer engine."""

    def __init__(self, servers: Sequence[ServerClient], dtype: torch.dtype, address: str | None) -> None:
        self.servers = list({server.url: server for server in servers}.values())
        self.dtype, self.address = dtype, address
        self._sender: Any = None
        self._shapes: list[tuple[str, torch.dtype, tuple[int, ...]]] = []

    def send(self, weights: Weights) -> None:
        # A server sizes its buffers before the first tensor comes.
        self._shapes = self._shapes or [(name, t.dtype, tuple(t.shape)) for name, t in cast(weights, self.dtype)]
        read_on_rank_zero(cast(weights, self.dtype), self._send)

    def close(self) -> None:
        if self._sender is not None:
            for server in self.servers:
                with suppress(EngineError):
                    server.post("/shutdown_weight_transfer_engine", retry=False)
            self._sender.shutdown()
            self._sender = None
            forget_import_errors()

    def _send(self, stream: NamedWeights) -> None:
        try:
            self._broadcast(stream)
        except (OSError, RuntimeError) as error:
            urls = ", ".join(server.url for server in self.servers)
            raise EngineError(f"Sending weights to {urls} over NCCL failed: {first_line(error)}") from error

    def _broadcast(self, stream: NamedWeights) -> None:
        from vllm.distributed.weight_transfer import ParamMeta, WeightSource

        source = _Source([ParamMeta(*entry) for entry in self._shapes], stream, torch.cuda.current_stream())
        offered = source if hasattr(WeightSource, "iter_full") else _IterableSource(source)
        self._sender = self._sender or self._connect(offered)
        self._sender.source = offered
        with ExitStack() as pauses, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*exceeds buffer_size_bytes")  # an embedding then gets a larger one
            for server in self.servers:
                pauses.enter_context(_paused(server))
            self._sender.send_weights()

    def _connect(self, source: Any) -> Any:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo, NCCLTrainerWeightTransferEngine

        sizes = [server.get("/get_world_size")["world_size"] for server in self.servers]
        meeting = NCCLTrainerInitInfo(
            *self._meeting_point(), world_size=1 + sum(sizes), packed_buffer_size_bytes=BUCKET_BYTES, rank=0
        )
        control = _Control(self.servers, sizes, lambda: self._sender.shutdown())
        return NCCLTrainerWeightTransferEngine.trainer_init(meeting, client=control, source=source)

    def _meeting_point(self) -> tuple[str, int]:
        """An address of this machine that all the servers can reach, and a free port on it."""
        address = self.address or min(map(_route_to, self.servers), key=lambda own: ip_address(own).is_loopback)
        with socket.socket() as probe:
            probe.bind((address, 0))
            return address, probe.getsockname()[1]


def _route_to(server: ServerClient) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # only asks for a route; nothing is sent
        probe.connect((urlsplit(server.url).hostname, 1))
        return probe.getsockname()[0]


@dataclass
class _Source:
    """vLLM's `WeightSource`, from 0.33."""

    metadata: list[Any]
    weights: NamedWeights
    gathering: torch.cuda.Stream

    def implements_iter_full(self) -> bool:
        return True

    def iter_full(self) -> NamedWeights:
        """Before 0.35, vLLM packs each bucket on another CUDA stream, and one gathered layer may span two buckets."""
        while True:
            packing = torch.cuda.current_stream()
            with torch.cuda.stream(self.gathering):
                entry = next(self.weights, None)
            if entry is None:
                return
            packing.wait_stream(self.gathering)
            entry[1].record_stream(packing)
            yield entry


@dataclass
class _IterableSource:
    """The `WeightSource` of vLLM 0.32."""

    source: _Source

    def metadata(self) -> list[Any]:
        return self.source.metadata

    def __iter__(self) -> NamedWeights:
        return self.source.iter_full()


@dataclass
class _Control:
    """vLLM's `VLLMWeightSyncClient`, for all servers at once. Nothing is retried, as a call is part of a collective."""

    servers: Sequence[ServerClient]
    sizes: Sequence[int]  # their numbers of GPUs
    abort: Callable[[], None]

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        offsets = accumulate(self.sizes[:-1], initial=init_info["rank_offset"])
        self._post("/init_weight_transfer_engine", ({"init_info": init_info | {"rank_offset": at}} for at in offsets))

    def start_weight_update(self) -> None:
        self._post("/start_weight_update", repeat(None))

    def update_weights(self, update_info: Any) -> None:
        try:
            self._post("/update_weights", repeat({"update_info": update_info}))
        except EngineError:
            self.abort()  # or the broadcast, in another thread, would wait for ever
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._post("/finish_weight_update", repeat(None))

    def _post(self, path: str, bodies: Iterable[dict[str, Any] | None]) -> None:
        pairs = zip(self.servers, bodies, strict=False)
        concurrently([partial(server.post, path, body, retry=False) for server, body in pairs])


@contextmanager
def shared_folder(parent: str | None, write: Callable[[Path], None]) -> Iterator[Path]:
    """A new folder that `write` has filled and that the servers can read. It is removed afterwards."""
    try:
        if parent:
            Path(parent).mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="lit-rlhf-weights-", dir=parent)).absolute()
    except OSError as error:
        raise EngineError(f"Cannot make a folder for the weights: {first_line(error)}") from error
    try:
        write(folder)
        if parent:  # the servers may run as another user: as open as the shared folder, and no more
            mode = folder.parent.stat().st_mode
            folder.chmod(mode & 0o2755)
            for file in folder.iterdir():
                file.chmod(mode & 0o644)
        yield folder
    except (OSError, SafetensorError) as error:
        raise EngineError(f"Cannot write the weights to {folder}: {first_line(error)}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _paused(server: ServerClient) -> Iterator[None]:
    """After a failure it stays paused, so that nobody samples from half of the new weights."""
    # From 0.34 the KV cache fills the GPU, and lends its memory to an update only if the pause has cleared it.
    server.post("/pause?mode=wait&clear_cache=true")
    yield
    if not server.post("/reset_prefix_cache")["success"]:
        raise EngineError(f"The vLLM server {server.url} did not clear its prefix cache. Is another client using it?")
    server.post("/resume")
