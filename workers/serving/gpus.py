"""Samples one server's GPUs through NVML."""

from contextlib import suppress
from typing import Any, NamedTuple

import pynvml

GpuSample = tuple[str, str, float]  # (the GPU's UUID, metric, value)


class Memory(NamedTuple):
    """Of one GPU, in bytes, as CUDA counts them: without what the driver reserves."""

    device: str
    total: int
    free: int


class Gpus:
    """Raises `OSError` where there is no NVIDIA driver."""

    def __init__(self, visible_devices: str) -> None:
        try:
            pynvml.nvmlInit()
            self._handles = {name: _handle(name) for name in visible_devices.split(",")}
            self._uuids = [pynvml.nvmlDeviceGetUUID(each) for each in self._handles.values()]
        except pynvml.NVMLError as error:
            raise OSError(f"NVML: {error}") from None

    def memory(self) -> list[Memory]:
        """Empty if any GPU lacks the reading."""
        try:
            read = {name: _memory(handle) for name, handle in self._handles.items()}
            return [Memory(name, m.total - m.reserved, m.free) for name, m in read.items()]
        except pynvml.NVMLError:
            return []

    def sample(self) -> list[GpuSample]:
        nvml, samples = pynvml, []
        readers = {
            "gpu_utilization": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
            "gpu_memory_bytes": lambda gpu: _memory(gpu).used,
            "gpu_power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
        }
        for uuid, handle in zip(self._uuids, self._handles.values(), strict=True):
            for metric, read in readers.items():
                with suppress(nvml.NVMLError):  # MIG slices and some cards lack a reading
                    samples.append((uuid, metric, float(read(handle))))  # type: ignore[no-untyped-call]
        return samples


def _handle(device: str) -> Any:
    """CUDA takes an index, a UUID or the start of one. NVML finds only a whole UUID."""
    if device.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(device))
    uuids = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):  # another GPU may be broken, or closed to us
            uuids.append(pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)))
    whole = [uuid for uuid in uuids if uuid.startswith(device)]
    return pynvml.nvmlDeviceGetHandleByUUID(whole[0] if len(whole) == 1 else device)


def _memory(handle: Any) -> Any:
    """Version 1 counts what the driver reserves as used, which nvidia-smi does not."""
    return pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
