"""How models and results look in a notebook: a few facts, and the first rows of a table."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdp.arrays import is_traced
from jaxdp.models.base import MDP

SHOWN = 10
_LONGEST_TEXT = 60


def card(
    title: str,
    facts: Mapping[str, Any],
    columns: Mapping[str, Sequence[Any]] | None = None,
    total: int = 0,
) -> str:
    """HTML in which all text is escaped. ``columns`` hold the first rows of ``total``."""
    rows = (_row("td", [value], _cell("th", name)) for name, value in facts.items())
    parts = [f"<b>{html.escape(title)}</b>", f"<table>{''.join(rows)}</table>"]
    if columns:
        body = [_row("td", row) for row in zip(*columns.values(), strict=True)]
        parts.append(f"<table>{_row('th', columns)}{''.join(body)}</table>")
        if total > len(body):
            parts.append(f"<small>{len(body)} of {total:,} rows</small>")
    # MathJax would otherwise set whatever lies between two dollar signs in labels as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _row(tag: str, values: Iterable[Any], first: str = "") -> str:
    return f"<tr>{first}{''.join(_cell(tag, value) for value in values)}</tr>"


def _cell(tag: str, value: Any) -> str:
    return f"<{tag}>{html.escape(_text(value))}</{tag}>"


def _text(value: Any) -> str:
    text = f"{value:.7g}" if isinstance(value, float | np.floating) else str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"


def listed(names: Sequence[Any]) -> str:
    """How many there are, and the first of them."""
    return f"{len(names):,}: {', '.join(map(str, names[:SHOWN]))}{', …' * (len(names) > SHOWN)}"


def is_readable(*fields: Any) -> bool:
    """Whether these are arrays whose numbers this process knows."""
    here = (hasattr(x, "shape") and getattr(x, "is_fully_addressable", True) for x in fields)
    return not is_traced(fields) and all(here)


def model_html(mdp: MDP) -> str | None:
    """None leaves the notebook to show ``repr(mdp)``. No table is read, however large."""
    if not is_readable(mdp._discount):
        return None
    discount, labels = np.asarray(mdp.discount), mdp.labels
    low, high = _text(discount.min()), _text(discount.max())
    facts = {
        "states": listed(labels.states) if labels else f"{mdp.num_states:,}",
        "actions": listed(labels.actions) if labels else f"{mdp.num_actions:,}",
        "batch": mdp.batch_shape or "one model",
        "discount": low if low == high else f"{low} to {high}",
        "objective": "least cost" if mdp.minimize else "greatest reward",
        "precision": mdp.dtype,
    }
    return card(type(mdp).__name__, facts)
