"""Offloads tensors' memory to the host for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lit_rlhf.parallel.fsdp import local


@contextmanager
def offloaded_to_host(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Free the tensors' memory, and refill it afterwards. They must not be read in between.

    It is the storage that moves, so every view of it, FSDP2's among them, stays valid.
    """
    storages = [local(tensor.detach()).untyped_storage() for tensor in tensors]
    distinct = {storage.data_ptr(): storage for storage in storages if storage.resizable() and storage.nbytes()}
    copies = []
    try:
        for storage in distinct.values():
            copies.append((storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)))
            storage.resize_(0)
        torch.cuda.empty_cache()
        yield
    finally:
        for storage, copy in copies:
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
