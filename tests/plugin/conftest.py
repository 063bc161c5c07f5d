"""`HLOX_DEVICE=cuda pytest tests/plugin` runs these tests on a GPU."""

import pytest


@pytest.fixture(scope="module")
def on_hlox():
    """Restarts JAX's backends with hlox as the default, and puts them back afterwards."""
    from support.plugin import DEVICE_COUNT, jax

    import jax.extend.backend  # isort: skip

    import hlox.jax

    before = jax.config.jax_platforms
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HLOX_DEVICE_COUNT", str(DEVICE_COUNT))
        jax.config.update("jax_platforms", "hlox,cpu")
        hlox.jax.register()
        jax.extend.backend.clear_backends()
        assert jax.default_backend() == "hlox"
    yield
    jax.config.update("jax_platforms", before)
    jax.extend.backend.clear_backends()
