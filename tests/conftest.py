"""Makes the tests, and the processes that they start, independent of the user's compile cache and shell."""

import os
import signal

import pytest

from hlox.hlo.collector import collector_paused

os.environ["HLOX_CACHE"] = "off"

# A background job starts with Ctrl-C ignored, and then the tests that interrupt an endless loop would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def interruptible():
    """For a test that signals its own process, which must not then be in a garbage collection.

    JAX has a callback in each, and Python drops a `KeyboardInterrupt` that is raised there.
    """
    with collector_paused():
        yield
