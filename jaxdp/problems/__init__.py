"""Ready-made models: textbook problems, random benchmarks and examples of each model form.

A numeric parameter may be an array, which gives a batch, or a JAX tracer, so that `jax.vmap` and
`jax.grad` pass through. Concrete parameters give float64 models.
"""

from jaxdp.problems.economics import bus_engine, job_search, savings
from jaxdp.problems.grids import grid_world, maze, maze_map, read_map
from jaxdp.problems.inventory import perishable_inventory
from jaxdp.problems.queues import tandem_queue
from jaxdp.problems.random import garnet
from jaxdp.problems.rental import car_rental
from jaxdp.problems.textbook import corridor, forest, gambler, robot, shortest_path_grid, small_grid

__all__ = [
    "bus_engine",
    "car_rental",
    "corridor",
    "forest",
    "gambler",
    "garnet",
    "grid_world",
    "job_search",
    "maze",
    "maze_map",
    "perishable_inventory",
    "read_map",
    "robot",
    "savings",
    "shortest_path_grid",
    "small_grid",
    "tandem_queue",
]
