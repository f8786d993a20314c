"""From findings to length rules: how the backends compare at each length, and whether a rule would beat `auto`."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from statistics import geometric_mean

from llamita.kernels.dispatch.rules import Rule
from llamita.server.commands.output import Json
from llamita.server.commands.tune.trial import Finding

WORTH_A_RULE = 0.9  # of auto's time

Ratios = dict[int, dict[str, float]]  # by length and backend


def backend_ratios(findings: Iterable[Finding], kind: str) -> Ratios:
    """Each backend's time, as a rule would run it, over that of `auto` as tuned. Step shapes count equally."""
    totals: dict[tuple[int, int, int], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    findings = [finding for finding in findings if finding.case.kind == kind]
    timed = [
        {choice for choice in finding.seconds if choice.config is None} for finding in findings
    ]
    for finding in findings:
        named = {choice.backend: choice for choice in set.intersection(*timed)}
        for name, choice in (named | {"auto": finding.chosen or finding.default}).items():
            for index, seconds in enumerate(finding.seconds[choice]):
                totals[finding.case.length, finding.case.rows, index][name] += seconds
    ratios: Ratios = {}
    for length, keys in groupby(sorted(totals), lambda key: key[0]):
        steps = [totals[key] for key in keys]
        names = sorted(steps[0].keys() - {"auto"})
        ratios[length] = {
            name: geometric_mean(step[name] / step["auto"] for step in steps) for name in names
        }
    return ratios


def faster_rule(ratios: Ratios, default: Rule) -> Json | None:
    """With its speedups at the lengths where it departs from `auto`."""
    best = {length: min(each, key=each.__getitem__) for length, each in ratios.items()}
    better = {
        length: name
        for length, name in best.items()
        if name != default.pick(length) and ratios[length][name] < WORTH_A_RULE
    }
    if not better:
        return None
    runs = groupby(ratios, lambda length: better.get(length, default.pick(length)))
    names, limits = zip(*((name, max(run)) for name, run in runs), strict=True)
    speedups = {length: 1 / ratios[length][name] for length, name in better.items()}
    return {"rule": str(Rule(names, limits[:-1])), "speedups": speedups}
