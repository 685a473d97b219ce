"""Benchmarks of jaxdp against other solvers and against the machine: `python -m benchmarks -h`."""
