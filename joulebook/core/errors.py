"""Errors whose message is written for the user: what was wrong, where, and what to do."""


class JoulebookError(Exception):
    """The work could not be done."""

    exit_status = 1


class InputError(JoulebookError):
    """A file or a reply cannot be read."""


class LimitError(InputError):
    """Input is past a stated limit."""


class NotFoundError(JoulebookError):
    """What was named does not exist."""


class StaleError(JoulebookError):
    """The stored figures rest on earlier settings."""


class UsageError(JoulebookError):
    """The command line is wrong."""

    exit_status = 2


class SettingsError(UsageError):
    """The settings are wrong."""
