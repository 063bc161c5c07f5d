"""Every use of a private name of JAX or jaxlib. Here jaxlib converts formats; it never optimises or runs."""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hlox.concurrency import imported
from hlox.hlo import HloError

TESTED_VERSIONS = "0.10 to 0.12"
_EARLIER_HOMES = {"jaxlib._hlo": "jaxlib._jax"}
"""For a module that the oldest jaxlib lacks, the one that had its names."""


class JaxUnavailableError(HloError):
    """JAX is not installed, or lacks something that hlox uses."""


class ConversionError(HloError):
    """jaxlib refused a program."""


def _check_installed(purpose: str) -> None:
    if importlib.util.find_spec("jaxlib") is None:
        raise JaxUnavailableError(None, f"{purpose} needs JAX; install it with: pip install 'hlox[jax]'")


def require_jax(purpose: str) -> Any:
    """The `jax` package. `purpose` starts the message if it is not installed."""
    _check_installed(purpose)
    return imported("jax")


def private(module: str, name: str, purpose: str) -> Any:
    """The dotted `name` in a module of JAX or jaxlib. `purpose` starts the message if it is missing."""
    _check_installed(purpose)
    if module in _EARLIER_HOMES and importlib.util.find_spec(module) is None:
        module = _EARLIER_HOMES[module]
    try:
        return functools.reduce(getattr, name.split("."), imported(module))
    except (ImportError, AttributeError) as error:
        version = importlib.metadata.version("jaxlib")
        raise JaxUnavailableError(
            None,
            f"{purpose} needs {module}.{name}, which jaxlib {version} does not provide ({error}); "
            f"hlox is tested with jax {TESTED_VERSIONS}",
        ) from None


# Formats


class XlaModule:
    """A module as jaxlib holds it."""

    def __init__(self, module: Any, purpose: str) -> None:
        self._module, self._purpose = module, purpose

    def text(self, *, large_constants: bool = True) -> str:
        options = private("jaxlib._hlo", "HloPrintOptions", self._purpose)()
        options.print_large_constants = large_constants
        with _refusals(self._purpose):
            return str(self._module.to_string(options))

    def proto(self) -> bytes:
        with _refusals(self._purpose):
            return bytes(self._module.as_serialized_hlo_module_proto())


def from_stablehlo(program: str | bytes) -> XlaModule:
    """Converts StableHLO text, bytecode or a portable artifact."""
    purpose = "reading StableHLO"
    convert = private("jaxlib._jax", "mlir.mlir_module_to_xla_computation", purpose)
    with _refusals(purpose):
        return XlaModule(convert(program).get_hlo_module(), purpose)


def device_counts(code: bytes) -> tuple[int, int]:
    """The replicas and partitions that StableHLO bytecode declares. The conversion to HLO drops them."""
    if b"mhlo.num_" not in code:
        return 1, 1
    purpose = "reading StableHLO"
    make_context = private("jax._src.interpreters.mlir", "make_ir_context", purpose)
    read = private("jaxlib.mlir.ir", "Module.parse", purpose)
    with _refusals(purpose), make_context():
        module = read(code)
        attributes = module.operation.attributes
        replicas, partitions = (
            int(attributes[key].value) if key in attributes else 1
            for key in ("mhlo.num_replicas", "mhlo.num_partitions")
        )
    return replicas, partitions


def from_proto(proto: bytes) -> XlaModule:
    """Reads a serialised `HloModuleProto`."""
    purpose = "reading an HLO proto"
    read = private("jaxlib._hlo", "HloModule.from_serialized_hlo_module_proto", purpose)
    with _refusals(purpose):
        return XlaModule(read(proto), purpose)


def text_to_proto(text: str, purpose: str = "writing an HLO proto") -> bytes:
    """A serialised `HloModuleProto` for HLO text."""
    read = private("jaxlib._hlo", "hlo_module_from_text", purpose)
    with _refusals(purpose):
        return XlaModule(read(text), purpose).proto()


def text_to_stablehlo(text: str) -> str:
    """StableHLO text for HLO text that has no fusions."""
    purpose = "writing StableHLO"
    computation = private("jaxlib._hlo", "XlaComputation", purpose)
    convert = private("jaxlib._jax", "mlir.xla_computation_to_mlir_module", purpose)
    proto = text_to_proto(text, purpose)
    with _refusals(purpose):
        return str(convert(computation(proto)))


@contextmanager
def _refusals(purpose: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        reason = re.sub(r"^[A-Z_]+: ", "", str(error)).strip()
        # What follows the first complaint quotes the program.
        complaint = " ".join(reason.splitlines()[: 2 if reason.startswith("Syntax error") else 1])[:2000]
        hint = "; export the function for fixed shapes" if "'stablehlo.dynamic_" in complaint else ""
        raise ConversionError(None, f"{purpose} failed: {complaint}{hint}") from None


# The plugin


_PLUGIN = "hlox's JAX plugin"
_MLIR = "jax._src.interpreters.mlir"


def register_plugin(platform: str, capsule: object) -> None:
    private("jax._src.xla_bridge", "register_plugin", _PLUGIN)(platform, c_api=capsule, priority=-1)


def register_failure(platform: str, error: Exception) -> None:
    """Makes `error` the reason that JAX gives for not starting the platform."""

    def fail() -> None:
        raise error

    private("jax.extend.backend", "register_backend_factory", _PLUGIN)(platform, fail, priority=-1)


def stablehlo_version() -> list[int]:
    current = private("jaxlib.mlir.dialects.stablehlo", "get_current_version", _PLUGIN)
    return [int(part) for part in current().split(".")]


# Lowering


class _BorrowedRules(dict[Any, Any]):
    """A platform's lowering rules, which falls back on the CPU's when asked: libraries add those late."""

    def __init__(self, borrows: Callable[[str, bool], bool], adapt: Callable[[Any], Any]) -> None:
        self._borrows, self._adapt = borrows, adapt
        self._common = private(_MLIR, "_lowerings", _PLUGIN)
        self._cpu = private(_MLIR, "_platform_specific_lowerings", _PLUGIN)["cpu"]
        self._inline = self._common[
            private("jax.lax", "add_p", _PLUGIN)
        ].inline  # Its type varies by version.

    def __contains__(self, primitive: Any) -> bool:
        if not super().__contains__(primitive) and self._borrows(primitive.name, primitive in self._cpu):
            entry = self._cpu.get(primitive) or self._common[primitive]
            self[primitive] = dataclasses.replace(entry, rule=self._adapt(entry.rule), inline=self._inline)
        return super().__contains__(primitive)

    def get(self, primitive: Any, default: Any = None) -> Any:
        return self[primitive] if primitive in self else default  # noqa: SIM401 (this is `get`)


def borrow_cpu_rules(
    platform: str,
    borrows: Callable[[str, bool], bool],
    describe_callbacks: Callable[[list[Any]], dict[str, str]],
) -> None:
    """Lets JAX lower for `platform`, with donation.

    A primitive is lowered inline, as if for the CPU, if `borrows(its name, whether the CPU has a rule for it)`.
    The module's frontend attributes get what `describe_callbacks` makes of its host callbacks.
    """
    ir = private("jaxlib.mlir", "ir", _PLUGIN)

    def adapt(rule: Callable[..., Any]) -> Callable[..., Any]:
        def lower(context: Any, *operands: Any, **parameters: Any) -> Any:
            if "branches" in parameters and not parameters.get("branches_platforms"):
                return rule(context, *operands, **parameters)  # An ordinary `cond`.
            module = context.module_context
            known, platforms, backend = len(module.host_callbacks), module.platforms, module.backend
            module.platforms = tuple("cpu" if name == platform else name for name in platforms)
            module.backend = None
            try:
                results = rule(context, *operands, **parameters)
            finally:
                module.platforms, module.backend = platforms, backend
            if len(module.host_callbacks) > known:
                entries = describe_callbacks(module.host_callbacks)
                module.module.operation.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(
                    {key: ir.StringAttr.get(value) for key, value in entries.items()}
                )
            return results

        return lower

    private(_MLIR, "_platform_specific_lowerings", _PLUGIN)[platform] = _BorrowedRules(borrows, adapt)
    private(_MLIR, "_platforms_with_donation", _PLUGIN).append(platform)


# One function


_JIT = "hlox.jit"


def code_and_constants(lowered: Any) -> tuple[bytes, list[Any]]:
    """A lowered function's StableHLO, and the constants that it takes before its own arguments."""
    code = private(_MLIR, "module_to_bytecode", _JIT)(lowered.compiler_ir("stablehlo"))
    return code, list(getattr(lowered._lowering, "const_args", ()))


@functools.cache
def trace_context() -> Callable[[], Any]:
    """A function that gives the settings of JAX's that tracing depends on, such as `jax_enable_x64`."""
    context: Callable[[], Any] = private("jax._src.config", "trace_context", _JIT)
    return context


def array_maker(aval: Any, sharding: Any) -> Callable[[Any], Any]:
    """Makes uncommitted JAX arrays of one type on one device, sharing a NumPy array's memory if JAX can."""
    put, devices = private("jaxlib._jax", "batched_device_put", _JIT), list(sharding.device_set)
    return lambda array: put(aval, sharding, [array], devices, False, enable_x64=True)


def release_dropped_arrays() -> None:
    """Makes JAX let go now of the NumPy arrays behind its deleted ones."""
    private("jaxlib._jax", "collect_garbage", _JIT)()
