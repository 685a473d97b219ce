"""Solve 500 random FrozenLake maps at three discounts, in one call."""

import gymnasium
import numpy as np
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import jaxdp

maps = [generate_random_map(size=8, p=0.9, seed=seed) for seed in range(500)]
lakes = [gymnasium.make("FrozenLake-v1", desc=rows) for rows in maps]
discounts = np.array([0.9, 0.99, 0.999])
batch = jaxdp.from_gymnasium(lakes, discount=discounts[:, None])

solution = jaxdp.value_iteration(batch)

print(batch, solution, sep="\n")
for discount, start in zip(discounts, solution.values[..., 0], strict=True):
    print(f"discount {discount}: the start is worth {start.mean():.4f}, at best {start.max():.4f}")
