"""Keeps the counts that penalties read up with the committed tokens."""

from llamita.model.runner import Runner
from llamita.server.core.table import SequenceTable


def count_tokens(table: SequenceTable, runners: list[Runner]) -> None:
    """A draft model has tables of its own."""
    all_tables = [runner.sampler.tables for runner in runners]
    rows: list[int] = []
    tokens: list[int] = []
    for sequence, counted in table.penalized.items():
        table.penalized[sequence] = len(sequence.tokens)
        if counted:
            new = sequence.tokens[counted:]
            rows += [sequence.index] * len(new)
            tokens += new
            continue
        history = sequence.tokens, len(sequence.prompt)
        for tables in all_tables:
            tables.start(sequence.index, *history, sequence.end_tokens, sequence.params.logit_bias)
    for tables in all_tables if tokens else ():
        tables.count(rows, tokens)
