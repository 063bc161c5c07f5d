"""A compiled program as JAX sees it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence

from hlox.analysis import cost
from hlox.concurrency import cached_property, importing
from hlox.formats import jaxlib_bridge
from hlox.hlo import Computation, HloError, Shape
from hlox.hlo.ir import post_order
from hlox.jax.pjrt import api, protos
from hlox.jax.pjrt.client import MEMORY_KIND, Client
from hlox.jax.pjrt.records import Arena, immortal
from hlox.jax.programs import Program
from hlox.runtime.program import Program as Schedule
from hlox.runtime.thunks import Space

_CONTROL_FLOW = ("call", "conditional", "while")
_FREE = ("constant", "get-tuple-element", "parameter", "reshape", "tuple")


class LoadedExecutable:
    """Compiles StableHLO, and makes the `%Executable` that buffers.ll runs. JAX's references keep it."""

    def __init__(self, client: Client, code: bytes, options: bytes) -> None:
        assignment = protos.assignment_in(options)
        partitions = protos.assigned_devices(assignment) or [[0]]
        if len(partitions[0]) > 1:
            raise HloError(None, "JAX asked for several replicas, where hlox expects partitions")
        devices = [client.devices[number] for (number,) in partitions]
        self._program = program = Program(code, client.backend, client.options, len(devices))
        self._arena = arena = Arena()
        parameters, results = program.executable.parameter_shapes, program.executable.result_shape.elements
        self._run: Callable[..., tuple[object, ...]] = program.flat_function()
        self.handle = arena.handle(
            id(self),
            id(self._run),
            len(parameters),
            arena.words(number in program.donated for number in range(len(parameters))),
            len(results),
            arena.words(client.kind(device, shape) for device in devices for shape in results),
        )

        def layouts(shapes: Sequence[Shape]) -> tuple[int, int]:
            return len(shapes), arena.words(client.layout(shape.rank) for shape in shapes)

        fingerprint = arena.text(hashlib.sha256(code + options).hexdigest())
        nothing = client.library.nothing
        arena.answer(
            self.handle,
            Executable_Name=arena.text(program.module.name),
            Executable_SizeOfGeneratedCodeInBytes=0,
            Executable_NumReplicas=1,
            Executable_NumPartitions=len(devices),
            Executable_NumOutputs=len(results),
            Executable_OutputElementTypes=(
                arena.integers(api.TYPE_CODES[shape.dtype] for shape in results),
                len(results),
            ),
            Executable_OutputDimensions=(
                len(results),
                arena.words(size for shape in results for size in shape.dims),
                arena.words(shape.rank for shape in results),
            ),
            Executable_OutputMemoryKinds=arena.texts([MEMORY_KIND] * len(results)),
            Executable_ParameterMemoryKinds=arena.texts([MEMORY_KIND] * len(parameters)),
            Executable_OutputLayouts=layouts(results),
            Executable_ParameterLayouts=layouts(parameters),
            Executable_OutputShardings=self._shardings(protos.op_shardings(program.result_tilings)),
            Executable_ParameterShardings=self._shardings(protos.op_shardings(program.parameter_tilings)),
            Executable_Fingerprint=fingerprint,
            Executable_GetCompileOptions=(*arena.text(options), 0, nothing),
            LoadedExecutable_Fingerprint=fingerprint,
            LoadedExecutable_IsDeleted=False,
            LoadedExecutable_AddressableDevices=arena.list_of([device.handle for device in devices]),
            LoadedExecutable_AddressableDeviceLogicalIds=arena.list_of(
                [partition << 32 for partition in range(len(devices))]
            ),
            LoadedExecutable_GetDeviceAssignment=(*arena.text(assignment), 0, nothing),
        )
        immortal(self)

    @cached_property
    def optimised_proto(self) -> bytes:
        """The module after hlox's passes, for `as_text()`."""
        return protos.with_config(jaxlib_bridge.text_to_proto(str(self._program.executable.module)))

    @cached_property
    def costs(self) -> tuple[int, int]:
        """The count and the address of the figures for `cost_analysis()`."""
        with importing():
            from hlox.backends.cuda.libraries.call import LibraryCall

        module = self._program.executable.module
        runs, figures = cost.executions(module), {"flops": 0, "bytes accessed": 0}
        for computation in post_order([module.entry], _bodies):
            for instruction in computation.instructions:
                if instruction.opcode not in (*_CONTROL_FLOW, *_FREE):
                    call = LibraryCall.of(instruction)
                    flops = call.flops if call else cost.flops(instruction)
                    figures["flops"] += runs[computation].times * flops
                    figures["bytes accessed"] += runs[computation].times * cost.bytes_moved(instruction)
        return len(figures), self._arena.named_values(figures)

    def memory_needs(self) -> tuple[int, int, int, int]:
        """The bytes of the arguments, of the results, of the results that reuse arguments, and of the arena."""
        program: Schedule | None = getattr(self._program.executable, "program", None)
        if program is None:
            raise NotImplementedError("the interpreter plans no memory")
        results = sum(part.nbytes for part in program.results)
        aliased = sum(part.nbytes for part in program.results if part.allocation.space is Space.ARGUMENT)
        return program.nbytes(Space.ARGUMENT), results, aliased, program.nbytes(Space.ARENA)

    def _shardings(self, shardings: list[bytes]) -> tuple[int, int, int]:
        return self._arena.texts(shardings) if shardings else (0, 0, 0)


def _bodies(computation: Computation) -> list[Computation]:
    return [body for i in computation.callers_within() if i.opcode in _CONTROL_FLOW for body in i.called]
