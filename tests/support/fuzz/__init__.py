"""Random valid HLO programs, and a check of a device against the interpreter on them.

Floats mostly hold small integers, on which every order of summing gives the same bits. Each value
carries a bound on its size and on its rounding error, so results are compared exactly or within a
tolerance that follows from the program, and nothing inexact ever reaches a comparison or an index.
"""

# Importing these registers their moves.
from support.fuzz import (  # noqa: F401
    chains,
    edges,
    loops,
    moves,
    patterns,
    products,
    rare_ops,
    structure,
    updates,
    wrappers,
)
from support.fuzz.check import Case, generate, mismatch, mismatch_after, mismatch_of_draft, shuffled_passes
from support.fuzz.formulas import generate_formulas

__all__ = [
    "Case",
    "generate",
    "generate_formulas",
    "mismatch",
    "mismatch_after",
    "mismatch_of_draft",
    "shuffled_passes",
]
