"""The path that every solver's call takes."""

from jaxdp.api.arguments import Request
from jaxdp.execution.options import Options
from jaxdp.execution.solving import execute
from jaxdp.solvers.loop import Algorithm
from jaxdp.solvers.solution import Solution


def run(algorithm: Algorithm, request: Request, options: Options) -> Solution:
    request.add_options(options)
    return execute(algorithm, request.mdp, request.arguments, request.ranks, options)
