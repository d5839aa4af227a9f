"""LoRA adapters for vLLM servers, through a folder that they can read."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from lit_rlhf.engines.adapters import rank_or_layer_obstacle, target_modules, write_adapter
from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.engines.weight_transfer import shared_folder
from lit_rlhf.errors import EngineError
from lit_rlhf.host import Adapter, LoraFactors
from lit_rlhf.parallel import ranks

_UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def server_obstacle(adapter: Adapter, url: str, info: dict[str, Any]) -> str | None:
    """Why a server with this `/server_info` cannot take the adapter, if it cannot."""
    config = info["vllm_config"].get("lora_config")
    if not config or not info["vllm_env"].get(_UPDATING):
        return f"{url} was not started with {_UPDATING}=1 and --enable-lora"
    if config["target_modules"] and (missing := set(target_modules(adapter)) - set(config["target_modules"])):
        return f"the --lora-target-modules of {url} lack {min(missing)}"
    return rank_or_layer_obstacle(adapter, config["max_lora_rank"])


class ServedAdapter:
    """The adapter's latest version on the servers. Rank 0 writes and loads it."""

    def __init__(self, servers: Sequence[ServerClient], dtype: torch.dtype, parent: str | None) -> None:
        self.servers, self.dtype, self.parent = {server.url: server for server in servers}.values(), dtype, parent
        self.name: str | None = None  # by which a request asks for it
        self._held = ExitStack()

    def send(self, adapter: Adapter, factors: LoraFactors) -> str | None:
        """Returns the obstacle, if a server did not take it."""
        self.name, obstacle = ranks.on_rank_zero(partial(self._replace, adapter, factors))
        return obstacle

    def close(self) -> None:
        self._held.close()

    def _replace(self, adapter: Adapter, factors: LoraFactors) -> tuple[str | None, str | None]:
        self.close()
        # The folder stays, as a server reads it again if other adapters push this one out of its cache.
        write = partial(write_adapter, adapter, factors, self.dtype)
        folder = self._held.enter_context(shared_folder(self.parent, write))
        name = folder.name  # a new one each time, so nothing in a prefix cache fits it
        for server in self.servers:
            try:
                server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, retry=False)
            except EngineError as error:
                if self.name is not None:  # it took the last version, so the fault is not the adapter's
                    raise
                self.close()
                return None, f"it did not load: {str(error).rstrip('.')}"
            self._held.callback(_unload, server, name)
        return name, None


def _unload(server: ServerClient, name: str) -> None:
    with suppress(EngineError):  # what remains is only a name
        server.post("/v1/unload_lora_adapter", {"lora_name": name}, retry=False)
