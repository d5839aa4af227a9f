"""A device's peak memory, without the tensors that torch counts although their memory is unmapped."""

from dataclasses import dataclass

import torch


@dataclass
class DevicePeak:
    _earlier: int = 0
    _unmapped: int = 0

    def read(self, device: torch.device) -> int:
        return max(self._earlier, torch.accelerator.max_memory_allocated(device) - self._unmapped)

    def set_unmapped(self, device: torch.device, size: int) -> None:
        """From now on, so many of the bytes that torch has allocated take no memory, as when vLLM sleeps."""
        self._earlier, self._unmapped = self.read(device), size
        torch.accelerator.reset_peak_memory_stats(device)


PEAK = DevicePeak()  # a process trains on one device
