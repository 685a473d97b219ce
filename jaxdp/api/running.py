"""The path that every solver's call takes."""

from jaxdp.api.arguments import Request
from jaxdp.execution.derivatives import with_derivative
from jaxdp.execution.options import Options
from jaxdp.execution.solving import execute
from jaxdp.models.base import MDP
from jaxdp.solvers.loop import Algorithm, Arguments
from jaxdp.solvers.solution import Solution
from jaxdp.solvers.undiscounted.choice import Either


def run(algorithm: Algorithm, request: Request, options: Options) -> Solution:
    request.add_options(options)

    def solve(mdp: MDP, arguments: Arguments) -> Solution:
        chosen = algorithm
        if isinstance(algorithm, Either) and not mdp.maybe_undiscounted:
            chosen = algorithm.discounted
        return execute(chosen, mdp, arguments, ranks, options)

    ranks = request.ranks
    return with_derivative(solve, request.mdp, request.arguments, ranks)
