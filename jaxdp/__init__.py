"""Dynamic programming for finite Markov decision processes, with true error bounds."""

from jaxdp import interop, learning, plot, problems
from jaxdp.analysis import Episodes, occupancy, simulate, stationary_distribution
from jaxdp.interop import from_gymnasium, from_mdptoolbox, from_quantecon, from_table, to_gymnasium
from jaxdp.models import MDP, DenseMDP, FunctionMDP, SparseMDP, StateGrid, stack
from jaxdp.models.labels import Labels
from jaxdp.runtime.failure import ConvergenceError
from jaxdp.runtime.options import Options
from jaxdp.solution import Solution, Status
from jaxdp.solvers.action_values import q_value_iteration
from jaxdp.solvers.adaptive import solve
from jaxdp.solvers.asynchronous import async_value_iteration
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.solvers.horizon import backward_induction
from jaxdp.solvers.operators import bellman_backup, greedy_policy, q_values
from jaxdp.solvers.policy_iteration import modified_policy_iteration, policy_iteration
from jaxdp.solvers.relative import relative_value_iteration
from jaxdp.solvers.soft import soft_value_iteration
from jaxdp.solvers.value_iteration import value_iteration
from jaxdp.storage import load, save
from jaxdp.sweeps import SweepResult, sweep

__all__ = [
    "MDP",
    "ConvergenceError",
    "DenseMDP",
    "Episodes",
    "FunctionMDP",
    "Labels",
    "Options",
    "Solution",
    "SparseMDP",
    "StateGrid",
    "Status",
    "SweepResult",
    "async_value_iteration",
    "backward_induction",
    "bellman_backup",
    "evaluate_policy",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "from_table",
    "greedy_policy",
    "interop",
    "learning",
    "load",
    "modified_policy_iteration",
    "occupancy",
    "plot",
    "policy_iteration",
    "problems",
    "q_value_iteration",
    "q_values",
    "relative_value_iteration",
    "save",
    "simulate",
    "soft_value_iteration",
    "solve",
    "stack",
    "stationary_distribution",
    "sweep",
    "to_gymnasium",
    "value_iteration",
]
