"""The options that override a recipe. Each is a Python value, or the text of a command line."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from stridewise.base.errors import InputError
from stridewise.base.recipe import Intensities, Recipe
from stridewise.engine.options import flag

NONE = "none"
"""The value that takes a setting out of a recipe. Python's None leaves it as it is."""

Parser = Callable[[str, Any], Any]


def numbers(name: str, given: Any, kind: type = float) -> tuple[Any, ...]:
    """Numbers from one, from a sequence, or from text such as 0,1,2 or 3x3x3."""
    try:
        if isinstance(given, str):
            return tuple(map(kind, re.split("[x×,]", given.lower())))
        items: Any = [given] if isinstance(given, Real) else given
        return tuple(map(operator.index if kind is int else float, items))
    except (TypeError, ValueError, OverflowError):
        wanted = "whole numbers" if kind is int else "numbers"
        raise InputError(f"{name} is {given!r}. Pass {wanted}, as in 1,2,3 or 3x3x3.") from None


def _whole(name: str, given: Any) -> tuple[int, ...]:
    return numbers(name, given, int)


def _one(parse: Parser) -> Parser:
    def parse_one(name: str, given: Any) -> Any:
        if len(items := parse(name, given)) != 1:
            raise InputError(f"{name} is {given!r}. Pass one number.")
        return items[0]

    return parse_one


def _text(name: str, given: Any) -> str:
    return str(given)


def _or_none(parse: Parser, nothing: Any = None) -> Parser:
    def parse_or_clear(name: str, given: Any) -> Any:
        return nothing if isinstance(given, str) and given.lower() == NONE else parse(name, given)

    return parse_or_clear


_OF_RECIPE: dict[str, Parser] = {
    "channels": _one(_whole),
    "orient": _or_none(lambda name, given: str(given).upper()),
    "axes": _or_none(_whole),
    "crop": flag,
    "scan_spacing": _or_none(numbers),
    "spacing": _or_none(numbers),
    "patch": _whole,
    "overlap": numbers,
    "mirror": _or_none(_whole, ()),
    "output": _text,
    "regions": _or_none(_whole),
    "threshold": _or_none(_one(numbers)),
}
_OF_INTENSITIES: dict[str, Parser] = {
    "nan": _or_none(_one(numbers)),
    "clip": _or_none(numbers),
    "normalize": _text,
    "percentiles": numbers,
    "saturate": flag,
    "mean": numbers,
    "std": numbers,
}
NAMES = (*_OF_RECIPE, *_OF_INTENSITIES, "no_clip", "no_mirror", "labels")


class Overrides:
    """The options of `NAMES` that a user gave."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._fields, self._intensities = (
            {
                name: parse(name, given)
                for name, parse in table.items()
                if (given := options.get(name)) is not None
            }
            for table in (_OF_RECIPE, _OF_INTENSITIES)
        )
        switches = ("clip", self._intensities, None), ("mirror", self._fields, ())
        for name, settings, off in switches:
            if flag(f"no_{name}", options.get(f"no_{name}")):
                if settings.get(name):
                    raise InputError(f"Pass --{name} or --no-{name}, but not both.")
                settings[name] = off
        self._labels = _parsed_labels(options.get("labels"))

    @property
    def given(self) -> list[str]:
        return [*self._fields, *self._intensities]

    def applied(self, recipe: Recipe) -> Recipe:
        """The recipe with all but the labels' names, which `named` adds once the net is known."""
        changes = dict(self._fields)
        if "scan_spacing" in changes:
            changes["sidecar"] = False
        if changes.get("regions", recipe.regions) != recipe.regions:
            changes["labels"] = {}  # The same numbers would now stand for other things.
        return replace(recipe, **changes, intensities=self._rules(recipe.intensities))

    def named(self, recipe: Recipe, labels: Sequence[int]) -> Recipe:
        """The recipe with the user's names for the `labels` that it can give."""
        if (names := self._labels) is None:
            return recipe
        if isinstance(names, Mapping):
            if absent := sorted(names.keys() - set(labels)):
                raise InputError(f"labels names {absent[0]}, which the model never gives.")
            return replace(recipe, labels=dict(sorted({**recipe.labels, **names}.items())))
        if len(names) != len(labels):
            raise InputError(
                f"labels has {len(names)} names, but the model gives {len(labels)} labels. "
                "Begin with the background, or name some by number, as in 1=spleen,3=liver."
            )
        return replace(recipe, labels=dict(zip(labels, names, strict=True)))

    def _rules(self, rules: Sequence[Intensities]) -> tuple[Intensities, ...]:
        changes = dict(self._intensities)
        if changes.keys() & {"normalize", "mean", "std"}:  # These replace the recipe's scheme.
            fixed = {"mean": (None,), "std": (None,)} if "normalize" in changes else {}
            changes = {"normalize": NONE, "limits": None, "then": None} | fixed | changes
        if changes.get("normalize", "percentile") != "percentile":
            changes = {"percentiles": None, "saturate": False} | changes
        by_channel = {name: changes.pop(name) for name in ("mean", "std") if name in changes}
        counts = {len(each) for each in (rules, *by_channel.values())} - {1}
        if len(counts) > 1 or 0 in counts:
            raise InputError("Pass mean and std one number each, or one per channel.")
        return tuple(
            replace(
                rules[number % len(rules)],
                **changes,
                **{name: each[number % len(each)] for name, each in by_channel.items()},
            )
            for number in range(max(counts, default=1))
        )


def _parsed_labels(given: Any) -> list[str] | dict[int, str] | None:
    """Names in order or by number, from a list, a dict, or text such as 1=spleen,3=liver."""
    if given is None:
        return None
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",")]
        if all(pairs := [re.fullmatch(r"(\d{1,10})\s*=\s*(.*)", name) for name in given]):
            return {int(pair[1]): pair[2] for pair in pairs if pair}
    if isinstance(given, Mapping):
        return dict(zip(_whole("labels", list(given)), map(str, given.values()), strict=True))
    if not (isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)):
        raise InputError(f"labels is {given!r}. Pass a list of names, or a dict of them by number.")
    return list(given)
