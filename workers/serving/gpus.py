"""Samples one server's GPUs through NVML."""

from contextlib import suppress
from typing import Any

import pynvml

GpuSample = tuple[str, str, float]  # (the GPU's UUID, metric, value)


class Gpus:
    """Raises `OSError` where there is no NVIDIA driver."""

    def __init__(self, visible_devices: str) -> None:
        try:
            pynvml.nvmlInit()
            by_index, by_uuid = pynvml.nvmlDeviceGetHandleByIndex, pynvml.nvmlDeviceGetHandleByUUID
            devices = visible_devices.split(",")
            handles = [by_index(int(each)) if each.isdigit() else by_uuid(each) for each in devices]
            self._handles: dict[str, Any] = {pynvml.nvmlDeviceGetUUID(h): h for h in handles}
        except pynvml.NVMLError as error:
            raise OSError(f"NVML: {error}") from None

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
