"""JAX imports this as it starts its backends, whether or not hlox is wanted, so it stands outside the package."""

import jax


def initialize() -> None:
    """Offers the platform to JAX, if JAX's `jax_platforms` names it."""
    if "hlox" in (jax.config.jax_platforms or "").split(","):
        import hlox.jax

        hlox.jax.register()
