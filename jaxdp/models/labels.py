"""Names for a model's states and actions."""

import dataclasses
from collections.abc import Hashable, Iterable


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Labels:
    """``states[s]`` names state number s, and ``actions[a]`` names action number a."""

    states: tuple[Hashable, ...]
    actions: tuple[Hashable, ...]

    def __init__(self, states: Iterable[Hashable], actions: Iterable[Hashable]) -> None:
        for field, given in (("states", states), ("actions", actions)):
            names = tuple(given.tolist() if hasattr(given, "tolist") else given)
            if len(set(names)) < len(names):
                raise ValueError(f"two {field} have the same label")
            object.__setattr__(self, field, names)

    def check_sizes(self, num_states: int, num_actions: int) -> None:
        if (len(self.states), len(self.actions)) != (num_states, num_actions):
            raise ValueError(
                f"{self} do not fit a model with {num_states} states and {num_actions} actions"
            )

    def __repr__(self) -> str:
        return f"Labels({len(self.states)} states, {len(self.actions)} actions)"
