from llamita.server.core.speculation.ngram import PromptLookup


def test_the_longest_match_wins_over_the_latest():
    assert PromptLookup().continuation([1, 2, 3, 4, 5, 6, 7, 9, 3, 4, 8, 1, 2, 3, 4], 7) == [
        5,
        6,
        7,
    ]


def test_a_short_period_goes_round_again_up_to_the_limit():
    assert PromptLookup().continuation([1, 2] * 20, 5) == [1, 2, 1, 2, 1]


def test_nothing_is_drafted_without_a_match():
    assert PromptLookup().continuation([1], 7) == PromptLookup().continuation([1, 2, 3], 7) == []


def test_misses_and_a_crowd_each_stop_short_matches():
    tokens, drafter = [1, 2, 3, 4, 5, 1, 2, 3], PromptLookup()
    assert drafter.continuation(tokens, 7) == [4, 5]
    assert drafter.continuation(tokens, 7, others=2) == []
    drafter.learn(0)
    drafter.learn(0)
    assert drafter.continuation(tokens, 7) == []
    drafter.learn(2)
    assert drafter.continuation(tokens, 7) == [4, 5, 1]
