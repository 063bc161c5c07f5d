"""Compares JAX on hlox with JAX on XLA: the cost of a call, of small compiles, and of a GPT-2 token.

    python benchmarks/jax_plugin.py [op-by-op] [call] [compile] [gpt2]

Both run in one process, turn about. `HLOX_DEVICE=cuda` compares on a GPU. The disk cache is off,
and the one that NVIDIA's driver keeps starts empty.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

PEER = "cuda" if os.environ.get("HLOX_DEVICE") == "cuda" else "cpu"
os.environ.update(JAX_PLATFORMS=",".join(dict.fromkeys(["hlox", "cpu", PEER])), HLOX_CACHE="off")
DRIVER_CACHE = tempfile.TemporaryDirectory()
os.environ.update(CUDA_CACHE_PATH=DRIVER_CACHE.name)
sys.path.append(str(Path(__file__).parent.parent / "examples"))

import flax.linen as nn  # noqa: E402
import gpt2  # noqa: E402
import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import optax  # noqa: E402

DEVICES = {"hlox": jax.devices("hlox")[0], "XLA": jax.devices(PEER)[0]}

ONE_OP_PROGRAMS = {
    "add": lambda x: x + x,
    "exp": jnp.exp,
    "sin": jnp.sin,
    "convert": lambda x: x.astype(jnp.int32),
    "broadcast": lambda x: jnp.broadcast_to(x, (3, *x.shape)),
    "transpose": jnp.transpose,
    "slice": lambda x: x[1:],
    "concatenate": lambda x: jnp.concatenate([x, x]),
    "sum": lambda x: x.sum(1),
    "max": lambda x: x.max(1),
    "argmax": lambda x: x.argmax(1),
    "cumsum": lambda x: jax.lax.cumsum(x, 1),
    "sort": jax.lax.sort,
    "gather": lambda x: x[np.array([3, 1, 4])],
    "scatter": lambda x: x.at[np.array([3, 1, 4])].add(1),
    "dot": lambda x: jax.lax.dot_general(x, x, (((1,), (1,)), ((), ()))),
    "convolution": lambda x: jax.lax.conv(
        x.reshape(-1, 1, 10, 10), x[:8, :9].reshape(8, 1, 3, 3), (1, 1), "SAME"
    ),
    "top_k": lambda x: jax.lax.top_k(x, 5),
    "fft": jnp.fft.rfft,
}


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.relu(nn.Conv(32, (3, 3))(images)), (2, 2), (2, 2)).reshape(len(images), -1, 32)
        x += nn.MultiHeadDotProductAttention(4)(nn.LayerNorm()(x))
        return nn.Dense(10)(nn.gelu(nn.Dense(128)(x.reshape(len(x), -1))))


def compare(label, unit, rounds, measure):
    """Prints the median of `measure(device, round)`, which gives seconds, for each of the two."""
    times = {name: [] for name in DEVICES}
    for number in range(rounds):
        for name, device in DEVICES.items():
            times[name].append(measure(device, number))
    ours, theirs = (statistics.median(own) * {"µs": 1e6, "ms": 1e3}[unit] for own in times.values())
    print(
        f"{label:24} hlox {ours:7.2f} {unit}   XLA {theirs:7.2f} {unit}   {ours / theirs:5.2f}x", flush=True
    )


def call():
    function, count = jax.jit(lambda x: x + 1), 2000

    def measure(device, _):
        x = function(jax.device_put(np.ones(8, np.float32), device))
        began = time.perf_counter()
        for _ in range(count):
            function(x).block_until_ready()
        return (time.perf_counter() - began) / count

    compare("trivial call", "µs", 15, measure)


def compile_one_op():
    for name, function in ONE_OP_PROGRAMS.items():

        def measure(device, number, function=function):
            x = jax.device_put(np.ones((32 + number, 100), np.float32), device)
            lowered = jax.jit(function).lower(x)
            began = time.perf_counter()
            lowered.compile()
            return time.perf_counter() - began

        compare(f"compile {name}", "ms", 15, measure)
    if PEER == "cuda":
        seconds = statistics.median(map(assemble_nothing, range(15)))
        print(f"of which, at the least: {seconds * 1e3:.2f} ms for the driver to assemble an empty kernel")


def assemble_nothing(number):
    from hlox.backends.cuda.device.gpu import Gpu
    from hlox.backends.cuda.device.kernels import LoadedModule

    began = time.perf_counter()
    LoadedModule(
        Gpu.get(), f".version 8.1\n.target sm_80\n.address_size 64\n.entry empty{number}() {{ ret; }}"
    )
    return time.perf_counter() - began


def train_without_jit():
    images, labels = jax.random.normal(jax.random.key(0), (32, 28, 28, 1)), jnp.arange(32) % 10
    model, optimiser = Classifier(), optax.adam(1e-3)
    weights = model.init(jax.random.key(1), images)

    def loss(weights):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(weights, images), labels).mean()

    updates, _ = optimiser.update(jax.grad(loss)(weights), optimiser.init(weights))
    return (model.apply(optax.apply_updates(weights, updates), images).argmax(1) == labels).mean()


def op_by_op():
    """Every compile that JAX asks for to set up a model and train it for a step, with no `jit`."""
    times = []

    def note(event, seconds, **_):
        if event.endswith("/backend_compile_duration"):
            times.append(seconds * 1e3)

    jax.monitoring.register_event_duration_secs_listener(note)
    for name, device in DEVICES.items():
        times.clear()
        with jax.default_device(device):
            train_without_jit().block_until_ready()
        median, ninetieth = np.percentile(times, [50, 90])
        print(
            f"op by op, on {name:4}        {len(times)} compiles: mean {np.mean(times):.1f} ms, "
            f"median {median:.1f} ms, 9 in 10 under {ninetieth:.1f} ms",
            flush=True,
        )


def decode():
    weights = gpt2.random_weights()
    placed = {}

    def measure(device, _):
        with jax.default_device(device):
            if device not in placed:
                placed[device] = jax.device_put(weights)
            return gpt2.generate(placed[device], [0], 32)[1]

    compare("GPT-2 token", "ms", 3, measure)


if __name__ == "__main__":
    parts = {"op-by-op": op_by_op, "call": call, "compile": compile_one_op, "gpt2": decode}
    if not parts.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        parts[part]()
