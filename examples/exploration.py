"""A near +1 and a far +10: a greedy learner mostly settles for the first, and explorers do not."""

import numpy as np

from jaxdp import problems, value_iteration
from jaxdp.learning import Boltzmann, CountBonus, EpsilonGreedy, learn

LAYOUT = """
    HS....
    .###..
    ...#.G
"""
START = 1

# Entering H pays 1 and entering G pays 10. Either ends the episode.
world = problems.grid_world(LAYOUT, hole_reward=1, goal_reward=10, step_reward=-0.02, discount=0.95)
rules = {
    "greedy": EpsilonGreedy(0.0),
    "decaying epsilon": EpsilonGreedy(1.0, half_life=2000),
    "Boltzmann": Boltzmann(temperature=1.0),
    "count bonus": CountBonus(scale=1.0),
}
options = {"steps": 2000, "replan_every": 10, "planner": value_iteration, "seed": np.arange(20)}
for name, rule in rules.items():
    learned = learn(world, START, exploration=rule, **options)
    heads_for_ten = learned.values[:, START] > 5
    print(f"{name:>16}: {heads_for_ten.mean():4.0%} of the learners head for +10")
