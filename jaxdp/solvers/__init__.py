"""The public solvers, each beside its algorithm. `run` is the path that they all take."""
