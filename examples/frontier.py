"""What does effort buy in two queues, and how much of that survives if their rates are wrong?"""

import matplotlib.pyplot as plt
import numpy as np

import jaxdp

queues = jaxdp.problems.tandem_queue(fast_cost=0.0, sparse=True)
effort = np.tile([0.0, 1.0, 1.0, 2.0], (queues.num_states, 1))  # fast servers, for each action
budgets = np.linspace(0, 120, 25)
frontier = jaxdp.solve_constrained(queues, effort[None], budgets[:, None], start=0)
print(frontier)

radii = np.linspace(0, 0.3, 13)
worst, best = (
    jaxdp.robust_value_iteration(queues, l1=radii, optimistic=hopeful).values[:, 0]
    for hopeful in (False, True)
)

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
left.plot(budgets, -frontier.value, marker=".")
left.set(xlabel="budget for fast service", ylabel="discounted cost of waiting")
right.fill_between(radii, -best, -worst, alpha=0.4)
right.set(xlabel="L1 radius, with no limit on fast service")
figure.savefig("frontier.png")
print("The plot is in frontier.png.")
