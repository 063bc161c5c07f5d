"""Runs JAX code on hlox and on XLA in one process."""

import importlib.metadata
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

jax = pytest.importorskip("jax")

DEVICE_COUNT = 4


def assert_agree(got, want, tolerance=2e-5):
    """Compares two pytrees. Floats are compared on the scale of each array's largest element."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if jax.dtypes.issubdtype(theirs.dtype, np.inexact):
            ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(function, *arguments, tolerance=2e-5):
    """Calls `function` with hlox as the default device, which it must be, and then with XLA's CPU."""
    with jax.default_matmul_precision("highest"):
        got = function(*arguments)
        arrays = [leaf for leaf in jax.tree.leaves(got) if isinstance(leaf, jax.Array)]
        assert {device.platform for array in arrays for device in array.devices()} == {"hlox"}
        with jax.default_device(jax.devices("cpu")[0]):
            assert_agree(got, function(*arguments), tolerance)
    return got


def normal(*dims, seed=0):
    return np.random.default_rng(seed).normal(size=dims).astype(np.float32)


def start_python(*arguments, **environment):
    """A Python process in which JAX finds hlox as a user's does."""
    if "hlox" not in importlib.metadata.entry_points(group="jax_plugins").names:
        pytest.skip("hlox is not installed, so JAX cannot find its entry point")
    settings = {**os.environ, "JAX_PLATFORMS": "hlox,cpu", **environment}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def run_script(script, **environment):
    """The exit status, the output and the error output."""
    with start_python("-c", textwrap.dedent(script), **environment) as process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, output, errors
