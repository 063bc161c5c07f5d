"""What a caller can ask of a compile."""

from __future__ import annotations

import difflib
import operator
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hlox.codegen.remarks import Listener
    from hlox.passes.pipeline import Observer

_KEYWORDS = (
    "donate", "strict", "tf32", "deterministic", "autotune", "disable_passes", "dump_to", "transport", "timeout",
)  # fmt: skip


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `hlox.compile`, which documents them, and some settings for tools.

    `observer` is shown the module and a `PassReport` after each pass.
    `on_remark` is told why fusion left two neighbours apart.
    `optimised` says that the module has been through the device's passes, so none is to run again.
    `draft` asks the CPU for code that is quicker to compile and slower to run, if the program is small.
    """

    donate: tuple[int, ...] = ()
    strict: bool = False
    tf32: bool = True
    deterministic: bool = False
    autotune: bool = False
    disable_passes: frozenset[str] = frozenset()
    dump_to: Path | None = None
    transport: str = "threads"
    timeout: float | None = None
    observer: Observer | None = None
    on_remark: Listener | None = None
    optimised: bool = False
    draft: bool = False

    @staticmethod
    def of(
        *,
        donate: Iterable[int] = (),
        disable_passes: Iterable[str] = (),
        dump_to: str | os.PathLike[str] | None = None,
        **switches: Any,
    ) -> Options:
        """The options for the keyword arguments of `hlox.compile`, as callers write them."""
        for name in switches.keys() - _KEYWORDS:
            raise TypeError(str(unknown("option", name, _KEYWORDS)))
        if isinstance(donate, int):
            raise TypeError(f"donate takes a list of parameter numbers, as in donate=[{donate}]")
        return Options(
            donate=tuple(sorted(set(map(operator.index, donate)))),
            disable_passes=frozenset([disable_passes] if isinstance(disable_passes, str) else disable_passes),
            dump_to=None if dump_to is None else Path(dump_to),
            **switches,
        )


def is_off(variable: str) -> bool:
    """Whether an environment variable turns off something that is on by default."""
    return os.environ.get(variable, "").lower() in ("off", "0", "false", "no")


class OptionError(ValueError):
    """A caller asked for a pass, a stage or a setting that does not exist or does not apply."""


def unknown(kind: str, word: object, choices: Iterable[str]) -> OptionError:
    """The error for a word that is not among `choices`, with a suggestion."""
    known = list(dict.fromkeys(choices))
    close = difflib.get_close_matches(str(word), known, n=3, cutoff=0.7) or difflib.get_close_matches(
        str(word), known, n=1
    )
    hint = f"did you mean {' or '.join(close)}?" if close else f"choose from {', '.join(known)}"
    return OptionError(f"there is no {kind} {word!r}; {hint}")
