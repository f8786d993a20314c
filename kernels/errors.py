class LlamitaError(Exception):
    """A fault in what the user supplied. Its message names the cause, so it is shown without a traceback."""
