"""A CPU program with a probe after each thunk."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Collection

import numpy as np

from hlox.backends.cpu.assemble import assemble
from hlox.backends.cpu.driver import write_driver
from hlox.backends.cpu.executable import CpuExecutable
from hlox.backends.cpu.thunks import Address, Implicit, NativeThunk, Source
from hlox.kernel import jit
from hlox.runtime.executable import Executable
from hlox.runtime.probes import RECORD_LLVM, Probed, Record, most_slots, with_probes
from hlox.runtime.thunks import Buffers, Kind, Thunk

_PROBE = Source(
    "probe",
    f"""{RECORD_LLVM}

declare i32 @clock_gettime(i32, ptr)

define internal void @probe(ptr %records, i64 %stride, ptr %ids, i64 %slot) nounwind {{
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 {time.CLOCK_MONOTONIC}, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  %device.at = getelementptr i32, ptr %ids, i64 2
  %device = load i32, ptr %device.at
  %device.wide = zext i32 %device to i64
  %offset = mul i64 %device.wide, %stride
  %record = getelementptr i8, ptr %records, i64 %offset
  call void @note_time(ptr %record, i64 %slot, i64 %now)
  ret void
}}""",
)


def add_probes(executable: Executable, whole: Collection[Thunk]) -> Probed:
    assert isinstance(executable, CpuExecutable)
    program = executable.program
    records = np.zeros((executable.device_count, *Record.shape(most_slots(program.thunks))), np.int64)

    def probe(slot: int) -> Thunk:
        arguments = (Address(records.ctypes.data, records), records.strides[0], Implicit.DEVICE, slot)
        return NativeThunk(Kind.PROBE, None, Buffers(), _PROBE, arguments)

    def collect() -> list[Record]:
        collected = records.copy()
        records[...] = 0
        return list(map(Record, collected))

    thunks, slots = with_probes(program.thunks, probe, whole)
    probed = dataclasses.replace(program, thunks=thunks)
    target = jit.host_target()
    binary = assemble(probed, write_driver(probed, target, apart=True), target)
    return Probed(CpuExecutable(program.module, binary, lambda: probed, executable._options), slots, collect)
