"""Dynamic programming for finite Markov decision processes, with true error bounds."""

import importlib
from typing import Any

# Each public name's module is imported when the name is first used, so a script loads only what
# it needs.
_MODULES = {
    "analysis": "Episodes occupancy simulate stationary_distribution successor_representation "
    "transition_matrix",
    "interop": "from_gymnasium from_mdptoolbox from_quantecon from_storm from_successors "
    "from_table to_gymnasium",
    "models": "MDP DenseMDP FunctionMDP Kronecker SparseMDP StateGrid TableMDP stack",
    "models.labels": "Labels",
    "models.rates": "from_rates",
    "runtime.failure": "ConvergenceError",
    "runtime.options": "Options",
    "solution": "Solution Status",
    "solvers.action_values": "q_value_iteration",
    "solvers.adaptive": "solve",
    "solvers.asynchronous": "async_value_iteration",
    "analysis.constrained": "ConstrainedSolution solve_constrained",
    "solvers.evaluation": "evaluate_policy",
    "solvers.goals": "reach_probability shortest_path",
    "solvers.horizon": "backward_induction",
    "solvers.operators": "bellman_backup greedy_policy q_values",
    "solvers.policy_iteration": "modified_policy_iteration policy_iteration",
    "solvers.relative": "relative_value_iteration",
    "solvers.robust": "RobustSolution robust_value_iteration",
    "solvers.soft": "soft_value_iteration",
    "solvers.value_iteration": "value_iteration",
    "storage": "load save",
    "sweeps": "SweepResult sweep",
    "transitions.interface": "Transitions",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
_PACKAGES = "axes", "interop", "learning", "plot", "problems"

__all__ = sorted([*_HOMES, *_PACKAGES])


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"jaxdp.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxdp' has no attribute {name!r}")
    globals()[name] = found = getattr(importlib.import_module(f"jaxdp.{_HOMES[name]}"), name)
    return found


def __dir__() -> list[str]:
    return __all__
