"""What the algorithms for γ < 1 share."""

from typing import NamedTuple

from jaxdp.bellman.bounds import Bracket, Outline, centred, outline, ranges
from jaxdp.models.arrays import Array
from jaxdp.models.process import Process
from jaxdp.solvers.loop import Algorithm, Arguments, Progress


class Context(NamedTuple):
    process: Process
    outline: Outline
    arguments: Arguments

    def initial_values(self, centre: bool = True) -> Array | None:
        """The caller's starting point, if any."""
        values = self.arguments.get("initial_values")
        if values is None:
            return None
        values = self.process.pinned(values.astype(self.process.dtype))
        if not centre:
            return values
        closed = self.outline.closed
        return centred(self.process, closed, values, *ranges(self.process, closed, values))

    def progress(self, proof: Bracket, sweeps: Array | float = 1.0) -> Progress:
        # In exact arithmetic the residual falls within this many steps of any method here.
        patience = 20 + 16 / self.process.constants.complement
        residual = proof.change.radius
        return Progress(proof.error, proof.rounding, proof.scale, residual, patience, sweeps)


class Discounted(Algorithm):
    def prepare(self, process: Process, arguments: Arguments) -> Context:
        return Context(process, outline(process), arguments)
