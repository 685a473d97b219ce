"""The runtime's tuning constants. None of them changes a result.

Those for a CPU were measured with ``python -m benchmarks`` on two EPYC cores. Those for an
accelerator are estimates from its bandwidth and the cost of a kernel launch.
"""

from jaxdp.stepping import Light

# What a sweep costs beyond reading its entries, in entries.
SWEEP_OVERHEAD = 1 << 10
# About five milliseconds of solving: enough to hide a dispatch, and little to wait for at the end.
GROUP_ENTRIES = 1 << 21
# A member this large hides the dispatch of a call of its own.
LARGE_ENTRIES = 1 << 18
# A group has this many members only if fetching and storing each costs a third of solving it. One
# kernel for the whole group saves that, but takes longer to compile.
TINY_MEMBERS = 1024
# Up to this many entries in all, padding a model to a common size costs far less than compiling.
PADDED_ENTRIES = 1 << 20

# Slices aim at this long, so that Ctrl-C, progress and checkpoints answer within a second.
SLICE_SECONDS = 0.7
# Each slice prepares its context and forms an answer again, which costs a sweep or two.
LEAST_SWEEPS = 4.0
# A cautious first guess: entries a second, and a sweep's overhead. A GPU is slow to start.
CPU_PACE, GPU_PACE = (2e9, SWEEP_OVERHEAD), (5e10, 1e6)
# The loop counts them in float32.
MOST_SWEEPS = 2.0**20

# Below this many entries a sweep, an accelerator spends its time launching kernels.
LAUNCH_ENTRIES = 1 << 24
# Each narrower `vmap` is compiled anew, so few widths are used.
NARROWING = 8


def light(entries: int, num_actions: int) -> Light:
    """On an accelerator, for a backup of this many entries."""
    return Light(entries <= LAUNCH_ENTRIES, entries <= LAUNCH_ENTRIES * num_actions)
