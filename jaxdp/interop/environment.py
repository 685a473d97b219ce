"""A model that behaves as a Gymnasium environment. Importing this module imports Gymnasium."""

import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.envs.registration import EnvSpec

from jaxdp.analysis.arguments import read_start, start_axes
from jaxdp.analysis.sampling import Simulator
from jaxdp.arrays import Array, precision_of
from jaxdp.models import MDP
from jaxdp.models.labels import Start


class ModelEnv(gymnasium.Env):
    """See `to_gymnasium`."""

    def __init__(self, mdp: MDP, start: Start) -> None:
        if mdp.batch_shape:
            raise ValueError(
                f"an environment needs one model, not a batch of shape {mdp.batch_shape}; "
                "choose a member with mdp[index]"
            )
        self.mdp = mdp
        self.observation_space = gymnasium.spaces.Discrete(mdp.num_states)
        self.action_space = gymnasium.spaces.Discrete(mdp.num_actions)
        self.spec = EnvSpec("jaxdp/Model-v0", entry_point=functools.partial(ModelEnv, mdp, start))
        terminal = self._sampler.process.terminal
        self._terminal = np.zeros(mdp.num_states, bool) if terminal is None else np.array(terminal)
        weights = ~self._terminal | self._terminal.all()
        if start is not None:
            weights = np.asarray(start := read_start(mdp, start))
            if not start_axes(start):
                weights = weights[..., None] == np.arange(mdp.num_states)
        if weights.ndim > 1:
            raise ValueError("start must be one state or one distribution over the states")
        self._starts = np.cumsum(weights, dtype=float)
        self._state: int | None = None

    @functools.cached_property
    def _sampler(self) -> Simulator:
        with precision_of(self.mdp.dtype):
            return jax.jit(Simulator.of)(self.mdp)

    def __getstate__(self) -> dict[str, Any]:
        # Unpickling would narrow the sampler's float64 arrays while JAX's x64 flag is off.
        return {name: field for name, field in vars(self).items() if name != "_sampler"}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        drawn = self.np_random.random() * self._starts[-1]
        self._state = int(np.searchsorted(self._starts, drawn, side="right"))
        self._over = bool(self._terminal[self._state])
        with precision_of(self.mdp.dtype):
            self._allowed = np.array(_allowed(self._sampler, np.int32(self._state)))
        return self._state, {"action_mask": self._allowed.astype(np.int8)}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        if not self.action_space.contains(np.asarray(action)):
            raise ValueError(f"the actions are 0 to {self.mdp.num_actions - 1}, not {action!r}")
        # A free pass or a made-up penalty would change the optimal values; a stand-in does not.
        action = int(action if self._allowed[action] else self._allowed.argmax())
        reward = 0.0
        if not self._over:
            uniform = self.np_random.random(dtype=self.mdp.dtype)
            with precision_of(self.mdp.dtype):
                step = _step(self._sampler, np.array([self._state, action], np.int32), uniform)
            state, paid, ended, self._allowed = map(np.asarray, step)
            self._state, reward, self._over = int(state), float(paid), bool(ended)
        info = {"action_mask": self._allowed.astype(np.int8), "action": action}
        return self._state, reward, self._over, False, info


@jax.jit
def _allowed(sampler: Simulator, state: Array) -> Array:
    return sampler.allowed(state[None])[0]


@jax.jit
def _step(sampler: Simulator, pair: Array, uniform: Array) -> tuple[Array, ...]:
    step = sampler.step(pair[:1], pair[1:], jnp.full(1, uniform, sampler.mdp.dtype))
    state = jnp.where(step.next_states[0] < 0, pair[0], step.next_states[0])
    return state, step.rewards[0], step.ended[0], _allowed(sampler, state)
