# The public names. `__init__.py` reads this list, as editors and type checkers do.
from . import (
    axes as axes,
    interop as interop,
    learning as learning,
    plot as plot,
    problems as problems,
)
from .analysis.constrained import (
    ConstrainedSolution as ConstrainedSolution,
    solve_constrained as solve_constrained,
)
from .analysis.distributions import (
    occupancy as occupancy,
    stationary_distribution as stationary_distribution,
)
from .analysis.matrices import (
    successor_representation as successor_representation,
    transition_matrix as transition_matrix,
)
from .analysis.simulation import Episodes as Episodes, simulate as simulate
from .interop import (
    from_gymnasium as from_gymnasium,
    from_mdptoolbox as from_mdptoolbox,
    from_quantecon as from_quantecon,
    from_storm as from_storm,
    from_successors as from_successors,
    from_table as from_table,
    to_gymnasium as to_gymnasium,
)
from .models import (
    MDP as MDP,
    DenseMDP as DenseMDP,
    FunctionMDP as FunctionMDP,
    Kronecker as Kronecker,
    SparseMDP as SparseMDP,
    StateGrid as StateGrid,
    TableMDP as TableMDP,
    stack as stack,
)
from .models.labels import Labels as Labels
from .models.rates import from_rates as from_rates
from .runtime.failure import ConvergenceError as ConvergenceError
from .runtime.options import Options as Options
from .solution import Solution as Solution, Status as Status
from .solvers.action_values import q_value_iteration as q_value_iteration
from .solvers.adaptive import solve as solve
from .solvers.asynchronous import async_value_iteration as async_value_iteration
from .solvers.evaluation import evaluate_policy as evaluate_policy
from .solvers.goals import reach_probability as reach_probability, shortest_path as shortest_path
from .solvers.horizon import backward_induction as backward_induction
from .solvers.operators import (
    bellman_backup as bellman_backup,
    greedy_policy as greedy_policy,
    q_values as q_values,
)
from .solvers.policy_iteration import (
    modified_policy_iteration as modified_policy_iteration,
    policy_iteration as policy_iteration,
)
from .solvers.relative import relative_value_iteration as relative_value_iteration
from .solvers.robust import (
    RobustSolution as RobustSolution,
    robust_value_iteration as robust_value_iteration,
)
from .solvers.soft import soft_value_iteration as soft_value_iteration
from .solvers.value_iteration import value_iteration as value_iteration
from .storage import load as load, save as save
from .sweeps import SweepResult as SweepResult, sweep as sweep
from .transitions.interface import Transitions as Transitions
