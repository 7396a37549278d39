"""Read what a step does on an H100 from its compiled HLO, with no GPU present.

    pip install "jax[cuda13]"
    JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 python -m examples.benchmarks.gpu_program

XLA's GPU runtime waits for the host at each test of a loop whose length it does not
know, and at each conditional. An ordinary step skips all such loops and branches.
"""

import argparse
import re
from collections import Counter
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.experimental import topologies

import nag_jax
from examples.benchmarks.tables import markdown_table

# The card's published limits, in the text form that XLA reads.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000
  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
CASES = (
    (22, "dense"),
    (3_000, "dense"),
    (20_000, "dense"),
    (20_000, "compressed"),
    (10**6, 10),
)
_MANY_ROWS = 10
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?%\S+ = (.*?) ([a-z-]+)\((.*)$", re.MULTILINE)


def count(hlo: str, size: int) -> Counter:
    """Of the instructions that always run, for `size` parameters."""
    totals, entry = Counter(), hlo[hlo.index("\nENTRY ") :].split("\n}")[0]
    for shape, operation, rest in _INSTRUCTION.findall(entry):
        axes = re.match(r"\w+\[(\d+),(\d+)\]", shape)
        large = bool(axes) and int(axes[1]) >= _MANY_ROWS and int(axes[2]) >= size
        copies = operation == "copy" or "wrapped_copy" in rest
        totals["Kernels"] += operation in ("fusion", "custom-call", "copy")
        totals["Copies of a matrix"] += copies and large
        totals["Waits for the host"] += operation == "conditional" or (
            operation == "while" and "known_trip_count" not in rest
        )
    return totals


def compiled_step(size: int, memory_size: int | str) -> str:
    card = topologies.get_topology_desc(
        platform="cuda", target_config=_H100, topology="1x1x1"
    )
    on_card = jax.sharding.make_single_device_sharding(card.devices[0])
    tx = nag_jax.ssnaq(memory_size=memory_size)

    def step(params: Array, state: optax.OptState) -> tuple[Array, optax.OptState]:
        value, grads = jax.value_and_grad(lambda x: jnp.sum(jnp.cosh(x)))(params)
        updates, state = tx.update(grads, state, params, value=value)
        return params + updates, state

    params = jax.ShapeDtypeStruct((size,), jnp.float32)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_card),
        (params, jax.eval_shape(tx.init, params)),
    )
    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(*inputs)
    return lowered.compile({"xla_gpu_autotune_level": 0}).as_text()


def main(arguments: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(arguments)
    totals = {case: count(compiled_step(*case), case[0]) for case in CASES}
    rows = [[f"{n:,}", str(m), *map(str, x.values())] for (n, m), x in totals.items()]
    print(markdown_table(["Parameters", "memory_size", *totals[CASES[0]]], rows))


if __name__ == "__main__":
    main()
