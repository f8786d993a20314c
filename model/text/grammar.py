"""A constraint on decoding: which tokens may come next."""

import llguidance

from llamita.kernels.errors import LlamitaError


class Grammar:
    """Where one sequence stands in a schema."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def allowed(self) -> bytes:
        """A byte for each token; zero forbids it."""
        allowed = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            reason = " ".join(self._matcher.get_error().partition("<state>")[0].split())  # without its debug dump
            reason = reason.replace("NoExtensionBias", "it reaches a point that no token can follow")
            raise LlamitaError(f"the schema cannot be enforced: {reason}")
        return allowed

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # a failure shows in the next `allowed`
