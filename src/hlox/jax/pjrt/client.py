"""The platform as JAX sees it: devices, their memories, and the kinds of buffer in them."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from hlox import __version__
from hlox.compiler import DEVICES
from hlox.concurrency import imported, importing
from hlox.hlo import DeviceError, Layout, Shape
from hlox.jax import PLATFORM
from hlox.jax.pjrt import api
from hlox.jax.pjrt.native import Library
from hlox.jax.pjrt.records import Arena, words_at
from hlox.options import Options, is_off
from hlox.runtime.values import aligned_copy

MEMORY_KIND = "device"
_MOST_DEVICES = 1024
_TOO_SMALL_TO_ALIGN = 512


class Device:
    """One device, with its one memory. `backend` is what `hlox.compile` calls the device."""

    def __init__(self, arena: Arena, library: Library, backend: str, number: int) -> None:
        self.number = number
        self._gpu: Any = None
        wait = (0, 0)
        if backend == "cuda":
            with importing():
                from hlox.backends.cuda.device.gpu import Gpu, gpu_count

            self._gpu = Gpu.get(number % gpu_count())
            synchronize = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuStreamSynchronize, ctypes.c_void_p)
            wait = (synchronize.value or 0, int(self._gpu.stream))
        self.handle, description = arena.handle(0, *wait), arena.handle()
        self.memory = arena.handle(0, methods=library.memory_methods)
        arena.answer(
            self.handle,
            Device_GetDescription=description,
            Device_IsAddressable=True,
            Device_LocalHardwareId=number,
            Device_AddressableMemories=arena.list_of([self.memory]),
            Device_DefaultMemory=self.memory,
            Device_GetAttributes=(0, 0, 0, library.nothing),
        )
        arena.answer(
            description,
            DeviceDescription_Id=number,
            DeviceDescription_ProcessIndex=0,
            DeviceDescription_Attributes=(0, 0),
            DeviceDescription_Kind=arena.text(backend),
            DeviceDescription_DebugString=arena.text(f"{PLATFORM}:{number}"),
            DeviceDescription_ToString=arena.text(f"HloxDevice(id={number}, kind={backend})"),
        )
        name = arena.text(f"HloxMemory(id={number})")
        arena.answer(
            self.memory,
            Memory_Id=number,
            Memory_Kind=arena.text(MEMORY_KIND),
            Memory_Kind_Id=0,
            Memory_DebugString=name,
            Memory_ToString=name,
            Memory_AddressableByDevices=arena.list_of([self.handle]),
        )

    @property
    def is_host(self) -> bool:
        return self._gpu is None

    @property
    def bytes_in_use(self) -> int:
        return int(words_at(self.handle, 3)[2])

    def copy_of(self, array: Any) -> Any:
        """A new array on this device."""
        if self._gpu is None:
            return array.copy() if array.nbytes <= _TOO_SMALL_TO_ALIGN else aligned_copy(array)
        moved = imported("hlox.backends.cuda.device.array").to_device(array, self._gpu)
        return moved.copy() if moved is array else moved


class Client:
    """The devices that `HLOX_DEVICE` and `HLOX_DEVICE_COUNT` ask for."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.backend = os.environ.get("HLOX_DEVICE") or "cpu"
        if self.backend not in DEVICES:
            raise DeviceError(f"HLOX_DEVICE is {self.backend!r}; choose from {', '.join(DEVICES)}")
        self.options = Options(draft=not is_off("HLOX_DRAFTS"))
        self._arena = arena = Arena()
        self.devices = [Device(arena, library, self.backend, n) for n in range(_device_count(self.backend))]
        self._layouts: dict[int, int] = {}
        self._kinds: dict[tuple[int, Shape], int] = {}
        self.handle = arena.handle()
        handles = arena.list_of([device.handle for device in self.devices])
        arena.answer(
            self.handle,
            Client_PlatformName=arena.text(PLATFORM),
            Client_PlatformVersion=arena.text(f"hlox {__version__}"),
            Client_ProcessIndex=0,
            Client_Devices=handles,
            Client_AddressableDevices=handles,
            Client_AddressableMemories=arena.list_of([device.memory for device in self.devices]),
        )

    def kind(self, device: Device, shape: Shape) -> int:
        """The `%Kind` of the buffers of this shape on this device."""
        kind = self._kinds.get((device.number, shape))
        if kind is None:
            arena = self._arena
            kind, dims = arena.handle(shape.nbytes, device.handle), arena.list_of(shape.dims)
            arena.answer(
                kind,
                Buffer_ElementType=api.TYPE_CODES[shape.dtype],
                Buffer_Dimensions=dims,
                Buffer_UnpaddedDimensions=dims,
                Buffer_DynamicDimensionIndices=(0, 0),
                Buffer_OnDeviceSizeInBytes=shape.nbytes,
                Buffer_Device=device.handle,
                Buffer_Memory=device.memory,
                Buffer_IsOnCpu=device.is_host,
                Buffer_Layout=self.layout(shape.rank),
            )
            self._kinds[device.number, shape] = kind
        return kind

    def layout(self, rank: int) -> int:
        """The row-major layout, which every buffer has."""
        if rank not in self._layouts:
            layout = self._arena.handle()
            text = self._arena.text(str(Layout(tuple(reversed(range(rank))))))
            self._arena.answer(layout, Layout_Serialize=(*text, 0, self.library.nothing))
            self._layouts[rank] = layout
        return self._layouts[rank]


def _device_count(backend: str) -> int:
    setting = os.environ.get("HLOX_DEVICE_COUNT")
    if setting:
        if not (setting.isdecimal() and 1 <= int(setting) <= _MOST_DEVICES):
            raise DeviceError(f"HLOX_DEVICE_COUNT is {setting!r}, but must be from 1 to {_MOST_DEVICES}")
        return int(setting)
    if backend != "cuda":
        return 1
    with importing():
        from hlox.backends.cuda.device.gpu import gpu_count

    return gpu_count()
