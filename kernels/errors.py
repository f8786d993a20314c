class LlamitaError(Exception):
    """A fault in what the user supplied. Its message names the cause, so it is shown without a traceback.

    Below the server, a message names a setting as its field in backticks, and the server puts in the variable's name.
    """
