"""A program from JAX, compiled, with its arguments and results as flat lists."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hlox import compiler
from hlox.concurrency import cached_property
from hlox.formats.converted import read_stablehlo
from hlox.hlo import Module, Shape
from hlox.hlo.attributes import Raw
from hlox.jax.lowering import bind_callbacks
from hlox.jax.partitioning import has_shard_map, partition
from hlox.jax.tilings import WHOLE
from hlox.ops.builder import Builder
from hlox.options import Options
from hlox.runtime.executable import Executable

TOKEN_ARRAY = np.zeros(0, np.bool_)
"""What a buffer holds that stands for a token."""

_DONOR = re.compile(r"\((\d+), \{")


class Program:
    """StableHLO for a number of devices. `module` is its HLO, with a tuple for a root.

    Without `reuse`, a run leaves even the `donated` arguments as they are.
    """

    def __init__(
        self, code: bytes, device: str, options: Options, count: int = 1, *, reuse: bool = True
    ) -> None:
        self.module = module = read_stablehlo(code, "the JAX program")
        self._callbacks = bind_callbacks(module)
        self.donated = _take_donations(module)
        root = module.entry.root
        if not root.shape.is_tuple:
            module.entry.root = root = Builder(module.entry, root.span).tuple(root)
            module.attrs.pop("entry_computation_layout", None)
        self.parameter_tilings = [WHOLE] * len(module.entry.parameters)
        self.result_tilings = [WHOLE] * len(root.shape.elements)
        if count > 1 or has_shard_map(module):
            self.parameter_tilings, self.result_tilings = partition(module, count)
        self._device, self._count = device, count
        self._options = dataclasses.replace(options, donate=tuple(sorted(self.donated)) if reuse else ())

    @cached_property
    def executable(self) -> Executable:
        return compiler.compile_with(self.module, self._device, self._options, 1, self._count)

    def flat_function(self) -> Callable[..., tuple[Any, ...]]:
        """Takes every device's arguments in a row, and gives their results so. Tokens are arrays."""
        executable = self.executable
        parameters, count = executable.parameter_shapes, executable.device_count
        has_tokens = not all(shape.is_array for shape in (*parameters, *executable.result_shape.elements))
        is_reference = executable.device not in ("cpu", "cuda")
        if count == 1 and not has_tokens and not is_reference:
            return executable.__call__

        def argument(array: Any, shape: Shape) -> Any:
            return array if shape.is_array else None

        def result(value: Any) -> Any:
            if value is None:
                return TOKEN_ARRAY
            return np.array(value, order="C") if is_reference else value  # It may be a view of anything.

        def run(*arrays: Any) -> tuple[Any, ...]:
            size = len(parameters)
            arguments = [
                tuple(map(argument, arrays[n * size : (n + 1) * size], parameters)) for n in range(count)
            ]
            return tuple([result(value) for values in executable.run(arguments) for value in values])

        return run


def _take_donations(module: Module) -> frozenset[int]:
    """The parameters that the header gives away. hlox picks for itself which result reuses which."""
    texts = [module.attrs.pop(key, Raw("")).text for key in ("input_output_alias", "buffer_donor")]
    return frozenset(int(number) for text in texts for number in _DONOR.findall(text))
