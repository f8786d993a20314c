"""The rules of a JSON object. They use llguidance's parameters to count members and mark those seen."""

from typing import NamedTuple

MAX_UNORDERED = 64  # a parameter has that many bits
# Where members are in order, the parameter has the commas so far, and the first member that may follow.
COUNT_BITS = 32
COUNT, PLACE = f"[0:{COUNT_BITS}]", f"[{COUNT_BITS}:64]"
MAX_COUNT = 2**COUNT_BITS - 1


class Members(NamedTuple):
    """Each member is the rule for a key, a colon and a value."""

    listed: list[tuple[str, bool]]  # and whether it is required
    # For keys that are not listed. They could repeat, so they count as one at most.
    free: str | None
    least: int
    most: int | None


# The choices of a member, when the object is complete, the parameter after a comma, and further rules.
Order = tuple[list[str], str, str, list[str]]


def object_rules(
    name: str, members: Members, any_order: bool, open: str, comma: str, close: str
) -> list[str]:
    listed, free, least, most = members
    required = [required for _, required in listed]
    if any_order and 0 < len(listed) <= MAX_UNORDERED and least <= len(listed):
        order = _in_any_order(name, members._replace(free=free if most is None else None))
    elif not free and all(required):
        return [f"{name}: {open} {f' {comma} '.join(rule for rule, _ in listed)} {close}"]
    else:
        order = _in_order(name, members)
    choices, complete, more, rules = order
    starts = [f"{open} {name}_next::0"] * (most != 0)
    starts += [f"{open} {close}"] * (not any(required) and not least)
    return [
        f"{name}: {' | '.join(starts)}",
        f"{name}_next::_: {' | '.join(choices)}",
        f"{name}_after::_: {close} %if {complete} | {comma} {name}_next::{more}",
        *rules,
    ]


def _in_order(name: str, members: Members) -> Order:
    """One flat choice, since a chain of some hundred rules overflows llguidance's stack."""
    listed, free, least, most = members
    most = None if most is None else min(most, MAX_COUNT)
    required_after = sum(required for _, required in listed)
    earliest = 0  # the place after the latest required member
    choices, rules = [], []
    for index, (member, required) in enumerate([*listed, (free, False)] if free else listed):
        required_after -= required
        others = len(listed) + bool(free) - index - 1  # that may follow it
        allowed = f"and(ge({PLACE}, {earliest}), le({PLACE}, {index}))"
        if least > others + 1:
            allowed = f"and({allowed}, ge({COUNT}, {least - others - 1}))"
        if most is not None and not required:
            allowed = f"and({allowed}, lt({COUNT}, {most - required_after}))"
        place = min(index + 1, len(listed))  # a free key may follow another
        choices.append(f"{member} {name}_{index}::bit_and({MAX_COUNT:#x}) %if {allowed}")
        # The condition always holds. Without one, llguidance inlines the rule and loses the place.
        moved = f"{name}_after::bit_or({place << COUNT_BITS:#x}) %if eq({PLACE}, 0)"
        rules.append(f"{name}_{index}::_: {moved}")
        earliest = index + 1 if required else earliest
    complete = f"and(ge({PLACE}, {earliest}), ge({COUNT}, {max(least - 1, 0)}))"
    more = f"lt({PLACE}, {len(listed) + bool(free)})"
    if most is not None:
        more = f"and({more}, lt({COUNT}, {max(most - 1, 0)}))"
    counted = f"incr({COUNT})" if least or most else "_"
    return choices, complete, f"{counted} %if {more}", rules


def _in_any_order(name: str, members: Members) -> Order:
    """The parameter has a bit for each member that was seen. The required ones have the lowest."""
    listed, free, least, most = members
    listed = sorted(listed, key=lambda member: not member[1])
    count, required = len(listed), sum(required for _, required in listed)
    choices = []
    for bit, (member, is_required) in enumerate(listed):
        allowed = f"bit_clear({bit})"
        if most is not None and not is_required:
            allowed = f"and({allowed}, bit_count_lt([{required}:{count}], {most - required}))"
        choices.append(f"{member} {name}_after::set_bit({bit}) %if {allowed}")
    if free:
        choices.append(f"{free} {name}_after::_")
    complete = f"bit_count_ge(_, {least})"
    if required:
        complete = f"and({complete}, is_ones([0:{required}]))"
    more = "" if free else f" %if bit_count_lt(_, {count if most is None else min(most, count)})"
    return choices, complete, f"_{more}", []
