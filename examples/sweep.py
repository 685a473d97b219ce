"""How much does a slippery floor cost in a random maze? Discounts × slips × mazes, to a table.

With --full it solves 40 × 25 × 100 models, and the same command resumes after an interruption.
"""

import sys

import numpy as np

import jaxdp
from jaxdp import problems

FULL = "--full" in sys.argv
DISCOUNTS, SLIPS, SEEDS = (40, 25, 100) if FULL else (3, 4, 5)


def build(discount, slip, seed):
    maze = problems.maze_map(8, 8, seed=seed)
    return problems.grid_world(maze, slip=slip, discount=discount, step_reward=-0.01, sparse=True)


def summary(solution):
    return {"worst_start": solution.values.min(), "total": solution.values.sum()}


result = jaxdp.sweep(
    build,
    discount=np.linspace(0.9, 0.99, DISCOUNTS),
    slip=np.linspace(0, 0.6, SLIPS),
    seed=range(SEEDS),
    batched=("discount", "slip"),  # grid_world takes arrays of these, and makes a batch
    summary=summary,
    checkpoint="maze_sweep.npz" if FULL else None,
)
print(result, f"with errors of at most {result.error_bound.max():.1g}")
print("The total value of all cells, averaged over mazes:")
print(result.to_pandas().pivot_table("total", index="discount", columns="slip").round(2))
