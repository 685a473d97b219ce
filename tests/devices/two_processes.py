"""Two JAX processes with two devices each. Run it in a network namespace of its own."""

import fcntl
import socket
import struct
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

ADDRESS = "127.0.0.1:29500"
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def launch():
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    command = [sys.executable, "-m", __spec__.name]
    processes = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    sys.exit(any([process.wait() for process in processes]))


def work(rank):
    jax.config.update("jax_enable_x64", True)
    jax.distributed.initialize(
        ADDRESS, 2, rank, coordinator_bind_address=ADDRESS, cluster_detection_method="deactivate"
    )
    import pytest

    import jaxdp
    from jaxdp.runtime import tuning
    from tests import reference

    tuning.MOST_SWEEPS = 10 + 7 * rank  # as if the machines differed in speed
    sharding = NamedSharding(jax.make_mesh((4,), ("x",)), PartitionSpec("x"))

    def own_half(array):
        return jax.make_array_from_process_local_data(sharding, np.split(array, 2)[rank])

    def check(solution, expected):
        assert solution.values.sharding.is_equivalent_to(sharding, expected.ndim)
        for shard in solution.values.addressable_shards:
            np.testing.assert_allclose(shard.data, expected[shard.index].astype(float), atol=1e-6)

    p, r = reference.random_tables(0, (4,), 12, 3)
    optimum = reference.optimal_values(p, r, 0.9)

    batch = jaxdp.DenseMDP(own_half(p), own_half(r), 0.9)
    check(jaxdp.value_iteration(batch), optimum)
    with pytest.raises(jaxdp.ConvergenceError, match=r"1 of 4 members \(3\)"):
        jaxdp.value_iteration(batch, max_iterations=[999, 999, 999, 1])

    table = jaxdp.DenseMDP(p[0], r[0], 0.9).to_sparse()
    parts = (np.asarray(table.successors), np.asarray(table.probabilities), r[0])
    large = jaxdp.SparseMDP(*map(own_half, parts), 0.9)
    check(jaxdp.value_iteration(large), optimum[0])
    stopped = jaxdp.value_iteration(large, time_limit=100 * rank, throw=False)
    assert stopped.status == jaxdp.Status.TIME_LIMIT
    with pytest.raises(ValueError, match="several processes"):
        jaxdp.value_iteration(large, checkpoint="unused.npz")

    # Every process has the whole batch, which does not divide evenly.
    copies = jaxdp.DenseMDP(p[0], r[0], np.full(5, 0.9))
    uneven = jaxdp.value_iteration(copies, devices=jax.devices())
    np.testing.assert_allclose(uneven.values, np.tile(optimum[0], (5, 1)).astype(float), atol=1e-6)
    jax.distributed.shutdown()


if __name__ == "__main__":
    work(int(sys.argv[1])) if sys.argv[1:] else launch()
