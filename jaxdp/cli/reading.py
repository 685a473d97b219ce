"""The model in the file that the command was given."""

import importlib.util
from argparse import Namespace
from typing import Any

import numpy as np

import jaxdp
from jaxdp.interop.storm import SUFFIXES
from jaxdp.models import MDP
from jaxdp.models.rates import RateMDP

_CSV, _STORM, _SAVED = "a CSV file", "a Storm file", "a saved model"
_KINDS = {".npz": _SAVED} | dict.fromkeys((".csv", ".tsv", ".txt"), _CSV)
_KINDS |= dict.fromkeys(SUFFIXES, _STORM)
# The options that suit only one kind of file.
_ONLY_FOR = dict.fromkeys(("terminal", "column", "encoding", "decimal"), _CSV)
_ONLY_FOR |= dict.fromkeys(("constants", "names"), _STORM)


def read_model(given: Namespace) -> MDP:
    if (kind := _KINDS.get(given.file.suffix.lower())) is None:
        raise ValueError(f"the name of {given.file} must end in one of {', '.join(_KINDS)}")
    for name, suited in _ONLY_FOR.items():
        if suited != kind and getattr(given, name):
            raise ValueError(f"--{name} is for {suited}, not for {kind}")
    # For a probability, --minimize asks for the least one, and says nothing about the rewards.
    is_chance = given.goal and not given.total
    has_costs = given.minimize and not is_chance
    if kind == _SAVED:
        return _paying(_read_saved(given, has_costs), given.rewards)
    if not (given.discount or given.goal):
        raise ValueError("say what to compute: pass --discount, as in --discount 0.95, or --goal")
    discount, rewards = np.squeeze(given.discount or 1.0), 0.0 if is_chance else given.rewards
    if kind == _STORM:
        return _read_storm(given, discount, rewards)
    return _paying(_read_table(given, discount, rewards, has_costs), given.rewards)


def _paying(mdp: Any, reward: float | str | None) -> MDP:
    """The model in which every step pays this, if it is a number."""
    if not isinstance(reward, float):
        return mdp
    if np.isinf(np.asarray(mdp._rewards)).any():  # as held, which pads no long row
        raise ValueError("--rewards would allow the actions that infinite rewards now forbid")
    return mdp.replace(rewards=np.full(mdp.num_states, reward, mdp.dtype), reward_per="state")


def _read_table(
    given: Namespace, discount: np.ndarray, rewards: float | str | None, has_costs: bool
) -> MDP:
    from jaxdp.interop.csv_files import read_csv  # these need pandas
    from jaxdp.interop.headers import REWARD_HEADERS, plain

    headers: dict[str, Any] = dict(given.column or [])
    labels = [headers.get(role, role) for role in ("state", "action", "next_state")]
    try:
        table = read_csv(given.file, labels, given.encoding or "utf-8-sig", given.decimal)
    except UnicodeError as error:
        raise ValueError(
            f"{given.file} is not {given.encoding or 'UTF-8'} text ({error}); save it as CSV "
            "UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
        ) from None
    except LookupError:
        raise ValueError(f"--encoding {given.encoding} is no known text encoding") from None
    if isinstance(rewards, str):
        headers["reward"] = rewards
    elif rewards is not None and set(REWARD_HEADERS).isdisjoint(map(plain, table)):
        table["reward"] = rewards
    ends = [*(given.terminal or []), *(given.goal or []), *(given.avoid or [])]
    options = {"normalize": given.normalize, "minimize": has_costs or None}
    return jaxdp.from_table(table, discount, terminal=ends, **headers, **options)


def _read_storm(given: Namespace, discount: np.ndarray, rewards: float | str | None) -> MDP:
    if importlib.util.find_spec("stormpy"):
        from stormpy import developer

        developer.set_log_level(developer.LogLevel.OFF)  # or it prints each error that it raises
    texts = [*(given.goal or []), *(given.avoid or []), given.start]
    return jaxdp.from_storm(
        given.file,
        discount,
        constants=",".join(given.constants or []),
        rewards=rewards,
        formulas=[text for text in texts if text and not text.isdecimal()],
        names=given.names,
        minimize=given.minimize,
        normalize=given.normalize,
    )


def _read_saved(given: Namespace, has_costs: bool) -> MDP:
    mdp = jaxdp.load(given.file)
    if not isinstance(mdp, MDP):
        raise ValueError(f"{given.file} holds a {type(mdp).__name__}, not a model")
    if isinstance(mdp, RateMDP) and (given.discount or given.rewards is not None):
        raise ValueError("a model of rates has no steps for --discount or --rewards to apply to")
    if isinstance(given.rewards, str):
        raise ValueError(f"a saved model has no rewards called {given.rewards!r}")
    changes: dict[str, Any] = {"minimize": True} if has_costs else {}
    if given.discount:
        shape = (-1, *[1] * len(mdp.batch_shape)) if len(given.discount) > 1 else ()
        changes["discount"] = np.reshape(given.discount, shape)
        changes |= {"discount_per": None} if mdp.discount_per else {}
    return mdp.replace(**changes) if changes else mdp
