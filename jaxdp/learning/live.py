"""Model-based learning in a live Gymnasium environment."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxdp.arrays import Array, ArrayLike
from jaxdp.learning.experience import Experience
from jaxdp.learning.exploration import EpsilonGreedy, Exploration, checked_rule
from jaxdp.learning.loop import Learned, Planner
from jaxdp.solution import Solution
from jaxdp.solvers.adaptive import solve
from jaxdp.solvers.arguments import static_count
from jaxdp.solvers.operators import q_values

if TYPE_CHECKING:
    import gymnasium


def learn_live(
    env: "gymnasium.Env",
    discount: float,
    *,
    steps: int,
    exploration: Exploration = EpsilonGreedy(),  # noqa: B008
    replan_every: int = 100,
    planner: Planner = solve,
    smoothing: float = 0.0,
    feasible: ArrayLike | None = None,
    experience: Experience | None = None,
    seed: int = 0,
) -> Learned:
    """`learn`, but stepping an environment whose two spaces are ``Discrete``.

    Args:
        env: A Gymnasium environment. ``terminated`` counts as an ending and ``truncated`` does not.
        discount: One number.
        steps, exploration, replan_every, planner, smoothing: As in `learn`, without batch axes.
        feasible: A mask ``[S, A]`` of the allowed actions.
        experience: A log to go on from; ε decays by its records too.
        seed: One integer.

    Returns:
        A `Learned`, which also holds the final ``experience``.

    Examples:
        >>> import gymnasium
        >>> learn_live(gymnasium.make("FrozenLake-v1"), 0.9, steps=200).visits.sum().item()
        200
    """
    steps, interval = static_count("steps", steps, 1), static_count("replan_every", replan_every, 1)
    sizes = _size("observation", env.observation_space), _size("action", env.action_space)
    experience = Experience(*sizes) if experience is None else experience
    if experience.visits.shape != sizes:
        raise ValueError(f"{experience} does not fit {sizes[0]} states and {sizes[1]} actions")
    if experience.minimize:
        raise ValueError("an environment pays rewards, but this experience holds costs")
    if any(map(np.ndim, (discount, *vars(checked_rule(exploration)).values()))):
        raise ValueError("one environment takes one discount and one exploration rule, not a batch")

    def plan(counts: Experience, values: Array, exploring: bool) -> tuple[Solution, np.ndarray]:
        bonus = exploration.bonus(counts.visits) if exploring else 0.0
        estimate = counts.to_mdp(
            discount, smoothing=smoothing, feasible=feasible, bonus=bonus, untried="uniform"
        )
        solution = planner(estimate, initial_values=values)
        return solution, np.asarray(q_values(estimate, solution.values))

    earlier = int(experience.visits.sum())
    solution, q = plan(experience, np.zeros(sizes[0]), True)
    # The environment takes the seed itself, so the learner needs a different stream.
    random = np.random.default_rng(seed).spawn(1)[0]
    state, curves = env.reset(seed=int(seed))[0], []
    for begin in range(0, steps, interval):
        end, records, episodes = min(steps, begin + interval), [], 0
        for time in range(begin, end):
            chances = exploration.probabilities(q[state], earlier + time)
            action = int(random.choice(sizes[1], p=chances / chances.sum(dtype=float)))
            reached, reward, terminated, truncated, _ = env.step(action)
            records.append((state, action, float(reward), reached, terminated))
            if not 0 <= reached < sizes[0]:
                raise ValueError(f"step {time} observed {reached}, outside {env.observation_space}")
            state = env.reset()[0] if terminated or truncated else reached
            episodes += bool(terminated or truncated)
        experience = experience.add(*zip(*records, strict=True))
        solution, q = plan(experience, solution.values, end < steps)
        curves.append((end, np.mean([record[2] for record in records]), episodes))
    ends, means, counts = map(np.array, zip(*curves, strict=True))
    policy = solution.policy if solution.policy.ndim == 1 else solution.policy.argmax(-1)
    return Learned(ends, means, counts, policy, solution.values, experience.visits, experience)


def _size(name: str, space: Any) -> int:
    if np.ndim(getattr(space, "n", ())) or getattr(space, "start", None) != 0:
        raise ValueError(f"the {name} space must be Discrete and start at 0, not {space}")
    return int(space.n)
