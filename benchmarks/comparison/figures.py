"""The results of the comparison, and the Markdown table that shows them."""

from dataclasses import dataclass

import numpy as np

COLUMNS = ("Case", "Interface", "Measure", "puna", "Peer", "Peer's", "Ratio", "Target", "Met", "Of ceiling", "Peer's")


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One measure, of puna and of one peer."""

    measure: str
    puna: float
    peer: str = ""
    baseline: float | None = None  # the peer's
    lower_is_better: bool = False
    target_ratio: float | None = None  # the least that the ratio may be
    limit: float | None = None  # the most that puna's figure may be
    ceiling: float | None = None  # the figure that the machine would allow

    @property
    def ratio(self):
        """Above 1 where puna is better."""
        if not (self.baseline and self.puna):
            return None
        return self.baseline / self.puna if self.lower_is_better else self.puna / self.baseline

    @property
    def met(self):
        if self.limit is not None:
            return self.puna <= self.limit
        return self.ratio >= self.target_ratio if self.ratio and self.target_ratio else None

    def cells(self):
        ratio = f"{self.ratio:.2f}x" if self.ratio else ""
        target = f"{self.target_ratio}x" if self.target_ratio else ""
        limit = f"at most {_number(self.limit)}" if self.limit else ""
        met = {True: "yes", False: "**no**", None: ""}[self.met]
        shares = [f"{x / self.ceiling:.0%}" if x and self.ceiling else "" for x in (self.puna, self.baseline)]
        return [
            self.measure,
            _number(self.puna),
            self.peer,
            _number(self.baseline),
            ratio,
            target or limit,
            met,
            *shares,
        ]


def against_peers(measure, results, key, *, lower_is_better=False, target_ratio=None, **fields):
    """A figure for each peer in `results`, which are as `Testbed.medians` gives them, or else one of puna alone.

    `target_ratio` is one for all, or a dict by the peers' names.
    """
    best = min if lower_is_better else max
    values = {name: best(variant[key] for variant in variants) for name, variants in results.items()}
    if "puna" not in values:
        return []
    fields |= {"measure": measure, "puna": values.pop("puna"), "lower_is_better": lower_is_better}
    targets = target_ratio if isinstance(target_ratio, dict) else dict.fromkeys(values, target_ratio)
    figures = [Figure(peer=name, baseline=x, target_ratio=targets.get(name), **fields) for name, x in values.items()]
    return figures or [Figure(**fields)]


def table_line(cells):
    return f"| {' | '.join(cells)} |"


def _number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else np.format_float_positional(value, 3, fractional=False, trim="-")
