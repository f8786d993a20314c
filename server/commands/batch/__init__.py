"""`llamita batch`: answers every row of a file, and goes on where it was after an interruption."""
