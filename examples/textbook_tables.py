"""The value tables and greedy policies of five textbook problems."""

import numpy as np

import jaxdp
from jaxdp import problems

ARROWS = np.array(list("←↓→↑"))


def show(title, mdp, values, width, digits=2):
    """A grid's values, beside the policy that is greedy for them."""
    no_choice = np.asarray(mdp.terminal) | (np.asarray(mdp.transitions).sum((1, 2)) == 0)
    arrows = np.where(no_choice, "·", ARROWS[jaxdp.greedy_policy(mdp, values)])
    print(f"\n{title}")
    for numbers, moves in zip(values.reshape(-1, width), arrows.reshape(-1, width), strict=True):
        print(*(f"{number:7.{digits}f}" for number in numbers), "  ", *moves)


grid = problems.small_grid()
wandering = jaxdp.evaluate_policy(grid, np.full((16, 4), 0.25), history=10)
for sweep in (1, 2, 3, 10):
    show(f"4×4 grid, uniform policy, sweep {sweep}", grid, wandering.history[sweep], width=4)
show("4×4 grid, uniform policy, in the limit", grid, wandering.values, width=4)

shortest = problems.shortest_path_grid()
values = np.zeros(16)
for _ in range(6):
    values = jaxdp.bellman_backup(shortest, values)
show("4×4 shortest path, after six sweeps of value iteration", shortest, values, width=4, digits=0)

corridor = problems.corridor()
print("\nCorridor, uniform policy")
values = np.zeros(4)
for sweep in (1, 2, 3):
    values = jaxdp.bellman_backup(corridor, values, np.full((4, 2), 0.5))
    print(f"  sweep {sweep}: {values[1:]}")

robot = problems.robot()
show("4×3 robot, optimal", robot, jaxdp.solve(robot).values, width=4, digits=3)

# Bold play wins within a few bets, so a long horizon gives the chances of the endless game.
gambler = jaxdp.backward_induction(problems.gambler(), 100, first_stage_only=True)
print("\nGambler: the chance of reaching 100")
for capital in (25, 50, 75):
    print(f"  from {capital}: {gambler.values[capital]:.2f}")
