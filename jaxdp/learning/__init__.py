"""When the model is unknown: estimating it from experience, exploring, and planning in turn."""

from jaxdp.learning.confidence import solve_with_confidence
from jaxdp.learning.estimated import EstimatedMDP
from jaxdp.learning.experience import Experience, estimate_mdp
from jaxdp.learning.exploration import Boltzmann, CountBonus, EpsilonGreedy, Exploration, Greedy
from jaxdp.learning.live import learn_live
from jaxdp.learning.loop import Learned, learn

__all__ = [
    "Boltzmann",
    "CountBonus",
    "EpsilonGreedy",
    "EstimatedMDP",
    "Experience",
    "Exploration",
    "Greedy",
    "Learned",
    "estimate_mdp",
    "learn",
    "learn_live",
    "solve_with_confidence",
]
