"""The choice of how much to guess, on made-up times."""

import random

from llamita.server.core.speculation.draft_lengths import (
    STALE_STEPS,
    AcceptanceRate,
    DraftLengths,
    StepTimes,
)


def target_seconds(rows):
    """Bound by memory up to six rows."""
    return max(0.075, 0.0125 * rows)


def speed_up(streams, chance_of_a_hit, steps=300):
    lengths, dice = DraftLengths(), random.Random(0)
    lengths.target.add(40, target_seconds(40))  # a prompt
    records, tokens, seconds = [AcceptanceRate() for _ in range(streams)], 0, 0.0
    for step in range(steps):
        counts = lengths.choose(
            {index: (each.rate(step), 8) for index, each in enumerate(records)}, streams
        )
        for depth in range(max(counts.values(), default=0)):
            rows = sum(count > depth for count in counts.values())
            lengths.draft.add(rows, target_seconds(rows) / 10)
            seconds += target_seconds(rows) / 10
        for index, count in counts.items():
            hits = next((hit for hit in range(count) if dice.random() >= chance_of_a_hit), count)
            records[index].learn(hits, count, step)
            tokens += hits
        rows = streams + sum(counts.values())
        lengths.target.add(rows, target_seconds(rows))
        tokens, seconds = tokens + streams, seconds + target_seconds(rows)
    return tokens / seconds / (streams / target_seconds(streams))


def test_a_good_draft_is_used_more_than_a_fair_one():
    assert speed_up(1, 0.9) > 2.6 > speed_up(1, 0.6) > 1.5


def test_it_backs_off_when_it_misses():
    assert speed_up(1, 0) > 0.98


def test_it_backs_off_under_load():
    assert speed_up(2, 0.7) > 1.5
    assert speed_up(16, 0.7) > 0.98


def test_after_misses_it_is_tried_again():
    record = AcceptanceRate()
    for now in range(20):
        record.learn(0, 3, now)
    assert record.rate(20) < 0.12 and record.rate(800) > 0.5


def test_unknown_rows_take_the_least_that_is_likely_and_old_times_are_forgotten():
    times = StepTimes()
    times.add(1, 1.0)
    times.add(40, 10.0)
    assert [times.table(200)[rows] for rows in (1, 4, 20, 80, 160)] == [1, 1, 5, 10, 20]
    for _ in range(STALE_STEPS + 1):
        times.add(1, 1.0)
    assert times.table(37)[37] == 18.5


def test_guesses_are_tried_when_only_a_prompt_and_one_row_were_timed():
    lengths = DraftLengths()
    lengths.target.add(40, 0.3)
    lengths.target.add(1, 0.032)
    lengths.draft.add(1, 0.004)
    assert lengths.choose({0: (0.6, 8)}, 1)


def test_a_lucky_time_for_more_rows_earns_no_guess():
    lengths = DraftLengths()
    for rows, seconds in ((16, 0.13), (18, 0.08), (19, 0.2), (200, 2)):
        lengths.target.add(rows, seconds)
    assert lengths.choose(dict.fromkeys(range(16), (0.6, 8)), 16) == {}
