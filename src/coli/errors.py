"""The errors that a user can do something about."""


class ColiError(Exception):
    """Bad input or a machine that can't do the job. The message names the cause and the remedy."""


class ContextOverflow(ColiError):
    """A sequence is longer than the context."""
