"""A near +1 and a far +10: a greedy learner mostly settles for the first, and explorers do not."""

import numpy as np

from jaxdp import problems
from jaxdp.learning import Boltzmann, CountBonus, EpsilonGreedy, Greedy, learn

LAYOUT = """
    HS....
    .###..
    ...#.G
"""
START = 1

# Entering H pays 1 and entering G pays 10. Either ends the episode.
world = problems.grid_world(LAYOUT, hole_reward=1, goal_reward=10, step_reward=-0.02, discount=0.95)
rules = {
    "greedy": Greedy(),
    "decaying epsilon": EpsilonGreedy(1.0, half_life=2000),
    "Boltzmann": Boltzmann(temperature=1.0),
    "count bonus": CountBonus(scale=1.0),
}
seeds = np.arange(50)[:, None]
learned = learn(
    world, START, steps=2000, exploration=[*rules.values()], replan_every=10, seed=seeds
)
heads_for_ten = learned.values[..., START] > 5  # [seed, rule]
for name, share in zip(rules, heads_for_ten.mean(0), strict=True):
    print(f"{name:>16}: {share:4.0%} of the learners head for +10")
