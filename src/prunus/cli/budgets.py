"""Shares and budgets as people type them, and the options that say how the data is used."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from prunus.base.errors import PrunusError
from prunus.coupling.selection import check_ratio
from prunus.cuts.floor import Floor
from prunus.cuts.width.goals import Goal


class RefitChoice(StrEnum):
    true = "true"
    bias = "bias"
    false = "false"


class EffortChoice(StrEnum):
    quick = "quick"
    normal = "normal"
    high = "high"


REFITS: dict[Any, Any] = {None: None, "true": True, "bias": "bias", "false": False}

KeepParams = Annotated[
    str | None, Option(metavar="SHARE", help="Keep this share of the parameters, such as 0.5.")
]
KeepMacs = Annotated[str | None, Option(metavar="SHARE", help="Keep this share of the MACs.")]
KeepBytes = Annotated[
    str | None, Option(metavar="SHARE", help="With --bits, keep this share of the bytes.")
]
Speedup = Annotated[
    str | None, Option(metavar="FACTOR", help="Make it this much faster here, such as 1.5.")
]
MinAgreement = Annotated[
    str | None,
    Option(
        metavar="SHARE",
        help="Find the smallest model that agrees this far with the dense one, such as 95%.",
    ),
]
Effort = Annotated[
    EffortChoice,
    Option(case_sensitive=False, help="How much work goes into keeping quality, with data."),
]
Uniform = Annotated[
    bool, Option("--uniform", help="Keep to widths that the config can state, for from_pretrained.")
]
MaxRatio = Annotated[
    list[str] | None,
    Option(metavar="[SELECTOR=]SHARE", help="The most that a budget takes from a group: 0.9."),
]
GlobalRanking = Annotated[
    bool, Option("--global-ranking", help="Take --ratio from all the groups' units together.")
]
Refit = Annotated[
    RefitChoice | None,
    Option(
        case_sensitive=False,
        help="Refit the layers, or only their biases. Default: true, but not for blocks.",
    ),
]
Steps = Annotated[int, Option(min=1, help="Prune in this many steps, ranking anew for each.")]
ReestimateBn = Annotated[
    bool, Option("--reestimate-bn", help="Measure BatchNorm's statistics again on the data.")
]
MaxMemory = Annotated[
    float, Option(metavar="GIB", min=0.001, max=1e6, help="The most memory for calibration.")
]


def parse_number(text: str, flag: str, what: str = "a share, such as 0.3 or 30%") -> float:
    try:
        value = float(text.strip().removesuffix("%").replace(",", "."))
    except ValueError:
        raise PrunusError(f"{flag} {text!r} is not {what}.") from None
    return value / 100 if "%" in text else value


def parse_share(text: str, flag: str) -> float:
    return check_ratio(parse_number(text, flag), flag)


def parse_shares(texts: list[str], flag: str) -> float | dict[Any, float]:
    """One share, or shares by selector. A share with no selector is for all the other groups."""
    shares = {}
    for text in texts:
        selector, _, number = (part.strip() for part in text.rpartition("="))
        shares[selector or "*"] = parse_share(number, flag)
    if "*" not in shares:
        return shares
    return shares["*"] if len(shares) == 1 else {"*": shares["*"]} | shares


def parse_goal(
    ratio: Any,
    speedup: str | None,
    global_ranking: bool,
    **shares: str | None,
) -> dict[str, Any]:
    """The arguments of ``prune`` that say how much goes. Empty if none was given."""
    goal = {"ratio": ratio} if ratio is not None else {}
    for name, text in shares.items():
        if text is not None:
            goal[name] = parse_number(text, f"--{name.replace('_', '-')}")
    if speedup is not None:
        factor = speedup.strip().lower().removesuffix("x")
        goal["speedup"] = parse_number(factor, "--speedup", "a factor, such as 1.5")
    if len(goal) > 1:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in goal)
        raise PrunusError(f"{flags} each say how much to remove. Give only one.")
    if not goal:
        return {}
    Goal.of(global_ranking, **goal)
    Floor.of(None, None, goal.get("min_agreement"))
    return {**goal, "global_ranking": global_ranking}
