"""JAX's features through the plugin, each against XLA."""

import numpy as np
import pytest

import hlox
from support.plugin import assert_agree, check, jax, normal

pytestmark = pytest.mark.usefixtures("on_hlox")
jnp, lax = jax.numpy, jax.lax

DTYPES = """
    bool_ int2 int4 int8 int16 int32 int64 uint2 uint4 uint8 uint16 uint32 uint64 float4_e2m1fn float8_e3m4
    float8_e4m3 float8_e4m3fn float8_e4m3fnuz float8_e4m3b11fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu
    bfloat16 float16 float32 float64 complex64 complex128
"""


def test_jit_grad_vmap_and_scan():
    def loss(w, xs):
        _, ys = lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h.sum()), jnp.zeros(8), xs)
        return lax.cond(ys[-1] > 0, jnp.sum, jnp.mean, ys**2)

    check(jax.jit(jax.vmap(jax.value_and_grad(loss), (None, 0))), normal(8, 8) / 3, normal(3, 5, 8))


def test_reductions_that_are_lowered_inline():
    def reductions(x):
        scans = lax.cumlogsumexp, lax.cummax, lax.cummin, lax.cumprod, lax.cumsum
        return x.argmax(0), x.argmax(1), x.argmin(1), [scan(x, axis) for scan in scans for axis in (0, 1)]

    check(jax.jit(reductions), normal(5, 8))
    if jax.__version_info__ >= (0, 12):  # Older versions do not let one platform choose.
        assert "call" not in jax.jit(reductions).lower(normal(5, 8)).as_text()


def test_op_by_op():
    def steps(x):
        x = jnp.asarray(x)
        y = x.at[1].set(2.0)[::-1] * 3
        return (
            jnp.sort(y.T @ x),
            y[y[:, 0] > 0],
            jax.grad(lambda v: jnp.sin(v).sum())(x),
            jnp.zeros((0, 3)) + 1,
        )

    check(steps, normal(4, 3))


def test_every_dtype_goes_in_and_comes_out():
    with jax.enable_x64(True):
        arrays = [np.array([[1, 0, 1], [1, 1, 0]]).astype(getattr(jnp, name)) for name in DTYPES.split()]
        assert_agree([jax.device_put(x) for x in arrays], arrays, 0)
        results = jax.jit(lambda xs: [(x.T, x.real.astype(jnp.float32)) for x in xs])(arrays)
        assert_agree(results, [(x.T, x.real.astype(np.float32)) for x in arrays], 0)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[::-1, ::2], lambda x: np.broadcast_to(x[0], (5, 6)), lambda x: x[1, 2]],
)
def test_host_arrays_may_have_any_strides(view):
    x = view(normal(4, 6))
    np.testing.assert_array_equal(jax.device_put(x), x)


def test_arrays_move_between_devices_and_platforms():
    x = normal(3, 4)
    on_third = jax.device_put(jax.device_put(x), jax.devices()[2])
    assert (on_third * 2).devices() == {jax.devices()[2]}
    on_xla = jax.device_put(on_third, jax.devices("cpu")[0])
    np.testing.assert_array_equal(jax.device_put(on_xla, jax.devices()[1]), x)


def test_random_numbers():
    @jax.jit
    def draw():
        a, b, c = jax.random.split(jax.random.key(7), 3)
        return jax.random.normal(a, (5, 3)), jax.random.permutation(b, 9), jax.random.gamma(c, 2.5, (4,))

    check(draw)


def test_linear_algebra():
    @jax.jit
    def factor(a):
        positive = a @ a.T + jnp.eye(len(a))
        q, r = jnp.linalg.qr(a)
        u, s, vt = jnp.linalg.svd(a)
        t, z = jax.scipy.linalg.schur(a)
        return [
            *(jnp.linalg.cholesky(positive), jnp.linalg.solve(positive, a), jnp.linalg.slogdet(positive)[1]),
            *(q @ r, s, u * s @ vt, jnp.linalg.eigh(positive)[0], z @ t @ z.T),
            jnp.sort(abs(jnp.linalg.eigvals(a))),
        ]

    check(factor, normal(20, 20), tolerance=1e-4)


def test_fft():
    check(jax.jit(lambda x: (jnp.fft.fft2(x), jnp.fft.irfft(jnp.fft.rfft(x) * 2))), normal(6, 16))


def test_platform_dependent_code_takes_the_branch_for_the_cpu():
    check(jax.jit(lambda x: lax.platform_dependent(x, cpu=jnp.sin, tpu=jnp.cos)), normal(3))


def test_a_donated_array_is_deleted_and_its_memory_reused():
    x, kept = jnp.asarray(normal(1000)) + 0, jnp.asarray(normal(1000))
    address = x.unsafe_buffer_pointer()
    y = jax.jit(jnp.add, donate_argnums=0)(x, kept)
    assert (x.is_deleted(), kept.is_deleted(), y.unsafe_buffer_pointer()) == (True, False, address)
    np.testing.assert_array_equal(y, 2 * normal(1000))
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        jax.jit(jnp.negative)(x)


def test_donation_spares_memory_that_numpy_sees():
    double = jax.jit(lambda x: x * 2, donate_argnums=0)
    source = normal(1000)
    x = double(source)
    view = np.asarray(x)
    y = double(x)
    del x
    assert_agree([source, view, y], [normal(1000) * n for n in (1, 2, 4)], 0)


def test_debug_print_keeps_its_order(capsys):
    @jax.jit
    def count(start):
        lax.fori_loop(start, start + 2, lambda i, _: jax.debug.print("step {}", i, ordered=True), None)
        jax.debug.print("unordered")

    count(0), count(5)
    jax.effects_barrier()
    lines = capsys.readouterr().out.splitlines()
    assert [line for line in lines if line != "unordered"] == ["step 0", "step 1", "step 5", "step 6"]
    assert lines.count("unordered") == 2


def test_pure_callbacks():
    def outer(x):
        y = jax.pure_callback(np.sin, x, x, vmap_method="sequential")
        return jax.pure_callback(
            lambda v: (np.cos(v), np.argmax(v).astype(np.int32)), (y, y.argmax()), y, vmap_method="sequential"
        )

    check(jax.jit(jax.vmap(outer)), normal(3, 4))


def test_a_callback_may_keep_its_arguments():
    from jax.experimental import io_callback

    seen = []
    jax.jit(lambda xs: lax.map(lambda x: io_callback(seen.append, None, x * 2, ordered=True), xs))(
        normal(3, 40)
    )
    assert_agree(seen, list(normal(3, 40) * 2), 0)


def test_a_compiled_function_reports_its_costs():
    function = jax.jit(lambda x, y: (x @ x.T) @ y + y, donate_argnums=1)
    compiled = function.lower(normal(300, 200), normal(300, 300)).compile()
    memory, square = compiled.memory_analysis(), 4 * 300 * 300
    assert compiled.cost_analysis()["flops"] == pytest.approx(2 * 300 * 300 * 500, rel=0.01)
    assert (memory.argument_size_in_bytes, memory.output_size_in_bytes) == (4 * 300 * 500, square)
    assert memory.temp_size_in_bytes >= square
    assert jax.profiler.device_memory_profile()


def test_hlox_s_own_executables_take_the_plugin_s_arrays():
    negate = hlox.parse("x = f32[3] parameter(0) ROOT y = f32[3] negate(x)")
    assert_agree(hlox.compile(negate, jax.devices()[0].device_kind)(jnp.asarray(normal(3))), -normal(3), 0)


def test_a_compiled_function_shows_hlox_s_module():
    compiled = jax.jit(lambda x: jnp.exp(x) + x).lower(normal(64)).compile()
    assert "fusion(" in compiled.as_text()
    assert_agree(compiled(normal(64)), np.exp(normal(64)) + normal(64))
