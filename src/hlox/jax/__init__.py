"""JAX on hlox: the plugin that runs a whole program, and `hlox.jit` for one function."""

from __future__ import annotations

from hlox.concurrency import importing

PLATFORM = "hlox"
"""hlox's name in `JAX_PLATFORMS`."""

_is_registered = False


def register() -> None:
    """Offers the platform to JAX."""
    global _is_registered
    if _is_registered:
        return
    with importing():
        from hlox.formats import jaxlib_bridge

    try:
        with importing():
            from hlox.jax import lowering
            from hlox.jax.pjrt import plugin

        lowering.install()
        jaxlib_bridge.register_plugin(PLATFORM, plugin.library().capsule())
    except Exception as error:  # JAX would only log it, and then say that it knows no such platform.
        jaxlib_bridge.register_failure(PLATFORM, error)
        return
    _is_registered = True
