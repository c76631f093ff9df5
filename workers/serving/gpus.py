"""Samples one server's GPUs through NVML."""

from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

GpuSample = tuple[str, str, float]  # (the GPU's UUID, metric, value)


class Memory(NamedTuple):
    """Of one GPU, in bytes."""

    device: str
    total: int
    free: int


class Gpus:
    """Raises `OSError` where there is no NVIDIA driver."""

    def __init__(self, visible_devices: str) -> None:
        try:
            pynvml.nvmlInit()
            by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
            self._devices = devices = visible_devices.split(",")
            handles = [by_index(int(each)) if each.isdigit() else by_uuid(each) for each in devices]
            self._handles: dict[str, Any] = {pynvml.nvmlDeviceGetUUID(h): h for h in handles}
        except pynvml.NVMLError as error:
            raise OSError(f"NVML: {error}") from None

    def memory(self) -> list[Memory]:
        """Empty if any GPU lacks the reading."""
        try:
            read = map(pynvml.nvmlDeviceGetMemoryInfo, self._handles.values())
            return [
                Memory(name, m.total, m.free) for name, m in zip(self._devices, read, strict=False)
            ]
        except pynvml.NVMLError:
            return []

    def sample(self) -> list[GpuSample]:
        nvml, samples = pynvml, []
        readers = {
            "gpu_utilization": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
            "gpu_memory_bytes": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used,
            "gpu_power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        }
        for uuid, handle in self._handles.items():
            for metric, read in readers.items():
                with suppress(nvml.NVMLError):  # MIG slices and some cards lack a reading
                    samples.append((uuid, metric, float(read(handle))))  # type: ignore[no-untyped-call]
        return samples
