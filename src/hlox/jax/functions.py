"""`hlox.jit`: one function on hlox, in a program that otherwise stays on XLA."""

from __future__ import annotations

import collections
import contextvars
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

from hlox.compiler import DEVICES, device_put
from hlox.formats import jaxlib_bridge
from hlox.hlo import DeviceError, Module
from hlox.jax import PLATFORM, exchange, lowering
from hlox.jax.programs import Program
from hlox.options import Options
from hlox.runtime.executable import Executable
from hlox.runtime.values import aligned_copy

jax = jaxlib_bridge.require_jax("hlox.jit")

_OPTIONS_OF_JAX = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")
_OPTIONS_OF_HLOX = ("strict", "tf32", "deterministic", "autotune", "disable_passes", "dump_to")
_NOT_OUTERMOST = (
    "a JAX transformation cannot be applied to a function from hlox.jit, since XLA would then run it; "
    "put hlox.jit outermost, as in hlox.jit(jax.grad(f))"
)

_is_tracing = contextvars.ContextVar("hlox.jit is tracing", default=False)
"""While it is, a call of another function from `hlox.jit` becomes part of the same program."""


@overload
def jit(function: Callable[..., Any], /, *, device: str = ..., **options: Any) -> Function: ...
@overload
def jit(*, device: str = ..., **options: Any) -> Callable[[Callable[..., Any]], Function]: ...
def jit(function: Callable[..., Any] | None = None, /, *, device: str = "cpu", **options: Any) -> Any:
    """Like `jax.jit`, but hlox compiles and runs the function. It takes and gives JAX arrays.

    Args:
        device: as for `hlox.compile`.
        options: `static_argnums`, `static_argnames`, `donate_argnums` and `donate_argnames`, as for
            `jax.jit`; `strict`, `tf32`, `deterministic`, `autotune`, `disable_passes` and `dump_to`,
            as for `hlox.compile`.
    """
    if device not in DEVICES:
        raise DeviceError(f"there is no device {device!r}; choose from {', '.join(DEVICES)}")
    for name in options.keys() - {*_OPTIONS_OF_JAX, *_OPTIONS_OF_HLOX}:
        known = ", ".join(("device", *_OPTIONS_OF_JAX, *_OPTIONS_OF_HLOX))
        raise TypeError(f"hlox.jit has no option {name}; it takes {known}")
    if function is None:
        return functools.partial(jit, device=device, **options)
    return Function(function, device, options)


class Function:
    """What `hlox.jit` gives. It compiles anew for each set of shapes, types and static arguments."""

    def __init__(self, function: Callable[..., Any], device: str, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._device = device
        self._options = {name: options[name] for name in _OPTIONS_OF_HLOX if name in options}
        self._static_numbers, self._static_names = _static_parameters(
            function, options.get("static_argnums"), options.get("static_argnames")
        )
        # Given both lists, JAX infers neither, so it cannot disagree with `_flatten` on what is static.
        self._jitted = jax.jit(
            function,
            keep_unused=True,
            static_argnums=tuple(self._static_numbers),
            static_argnames=tuple(self._static_names),
            donate_argnums=options.get("donate_argnums"),
            donate_argnames=options.get("donate_argnames"),
        )
        self._context = jaxlib_bridge.trace_context()
        self._compiled: dict[Any, _Compiled] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing.get():
            return self._jitted(*args, **kwargs)
        leaves, signature = self._flatten(args, kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            if jax.default_backend() == PLATFORM:
                return self._jitted(*args, **kwargs)
            raise TypeError(_NOT_OUTERMOST)
        return self._compiled_for(signature, args, kwargs)(leaves)

    def lower(self, *args: Any, **kwargs: Any) -> Module:
        """The HLO that JAX gives for such arguments, which may be `jax.ShapeDtypeStruct`s."""
        return self._compiled_for(self._flatten(args, kwargs)[1], args, kwargs).program.module.clone()

    def compile(self, *args: Any, **kwargs: Any) -> Executable:
        """The executable that a call with such arguments runs, with its `module` and its `thunks`."""
        return self._compiled_for(self._flatten(args, kwargs)[1], args, kwargs).program.executable

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """The arrays among the arguments, and all that decides whether a compile can serve."""
        static: list[Any] = []
        if self._static_numbers or self._static_names:
            numbers = {number + len(args) if number < 0 else number for number in self._static_numbers}
            static += [(n, type(x), x) for n, x in enumerate(args) if n in numbers]
            static += [(k, type(kwargs[k]), kwargs[k]) for k in sorted(self._static_names & kwargs.keys())]
            args = [x for n, x in enumerate(args) if n not in numbers]
            kwargs = {k: x for k, x in kwargs.items() if k not in self._static_names}
        leaves, structure = jax.tree_util.tree_flatten((args, kwargs))
        try:
            avals = tuple(map(jax.typeof, leaves))
        except TypeError as error:
            raise TypeError(f"{error} List the argument in static_argnums or static_argnames.") from None
        return leaves, (structure, avals, tuple(static), self._context())

    def _compiled_for(self, signature: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> _Compiled:
        try:
            compiled = self._compiled.get(signature)
        except TypeError as error:
            raise TypeError(f"a static argument must be hashable: {error}") from None
        if compiled is None:
            lowering.install()
            token = _is_tracing.set(True)
            try:
                traced = self._jitted.trace(*args, **kwargs)
            finally:
                _is_tracing.reset(token)
            _, avals, *_ = signature
            _refuse_hidden_inputs(traced, avals)
            compiled = self._compiled[signature] = _Compiled(traced, avals, self._device, self._options)
        return compiled


class _Compiled:
    """The function for one signature. Its program takes tokens, then constants, then the arguments."""

    def __init__(self, traced: Any, avals: Sequence[Any], device: str, options: dict[str, Any]) -> None:
        lowered = traced.lower(lowering_platforms=(PLATFORM,))
        code, constants = jaxlib_bridge.code_and_constants(lowered)
        # On a GPU, XLA may still be reading a donated array, and does not say when it has finished.
        self._reuses = device == "cpu"
        self.program = program = Program(code, device, Options.of(**options), reuse=self._reuses)
        shapes = [parameter.shape for parameter in program.module.entry.parameters]
        first = len(shapes) - len(avals)
        self._shapes = shapes[first:]
        self._readers = [exchange.reader(*pair, device) for pair in zip(avals, self._shapes)]
        self._leading = [None] * (first - len(constants)) + [
            device_put(exchange.reader(jax.typeof(constant), shape, device)(constant), device)
            for constant, shape in zip(constants, shapes[first - len(constants) :])
        ]
        self._donated = sorted(number - first for number in program.donated)
        results = [shape for shape in program.module.entry.root.shape.elements if shape.is_array]
        self._writers = [exchange.writer(*pair, device) for pair in zip(traced.jaxpr.out_avals, results)]
        self._structure = jax.tree.structure(traced.out_info)

    def __call__(self, leaves: list[Any]) -> Any:
        executable = self.program.executable  # If it is refused, no argument has been donated.
        arrays = self._arguments(leaves) if self._donated else [f(x) for f, x in zip(self._readers, leaves)]
        results = [x for x in executable(*self._leading, *arrays) if x is not None]
        if self._donated and self._reuses:
            for result in results:
                exchange.note_result(result)
        return self._structure.unflatten([write(x) for write, x in zip(self._writers, results)])

    def _arguments(self, leaves: list[Any]) -> list[Any]:
        """The arguments of a call that has donations. An array that is also passed as itself is kept."""
        uses = collections.Counter(map(id, leaves))
        taken = [number for number in self._donated if uses[id(leaves[number])] == 1]
        doomed = {n for n in taken if isinstance(leaves[n], jax.Array) and not leaves[n].is_deleted()}
        # The others go first: if one of them cannot be read, nothing has been deleted.
        arrays = [None if n in doomed else self._readers[n](leaf) for n, leaf in enumerate(leaves)]
        for number in self._donated:
            leaf, read = leaves[number], self._readers[number]
            if number not in doomed:
                if self._reuses:
                    arrays[number] = aligned_copy(arrays[number])
            elif self._reuses:
                arrays[number] = exchange.surrender(leaf, read, self._shapes[number])
            else:
                arrays[number] = self.program.executable._accept(read(leaf))  # This keeps its memory.
                leaf.delete()
        return arrays


def _refuse_hidden_inputs(traced: Any, avals: Sequence[Any]) -> None:
    """Raises `TypeError` if the program would take or change something besides its arguments' values."""
    if len(traced.jaxpr.in_avals) != len(avals):  # It closes over a value that JAX is tracing.
        raise TypeError(_NOT_OUTERMOST)
    takes_ref = any(isinstance(aval, jax.ref.AbstractRef) for aval in avals)
    if takes_ref or any(isinstance(constant, jax.Ref) for constant in traced.jaxpr.consts):
        raise TypeError(
            "a function from hlox.jit cannot use a jax.Ref from outside; "
            "pass its value and return the new one, or use jax.jit with JAX_PLATFORMS=hlox,cpu"
        )


def _static_parameters(
    function: Callable[..., Any], numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
) -> tuple[frozenset[int], frozenset[str]]:
    """As in `jax.jit`, whichever of the two is left out follows from the function's signature."""
    listed = () if numbers is None else numbers if isinstance(numbers, Iterable) else [numbers]
    given_numbers = frozenset(map(operator.index, listed))
    given_names = frozenset([names] if isinstance(names, str) else names or ())
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return given_numbers, given_names
    if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
        count = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
        given_numbers = frozenset(n + count if -count <= n < 0 else n for n in given_numbers)
    either = {n: p.name for n, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD}
    if names is None:
        return given_numbers, frozenset(name for n, name in either.items() if n in given_numbers)
    if numbers is None:
        return frozenset(n for n, name in either.items() if name in given_names), given_names
    return given_numbers, given_names
