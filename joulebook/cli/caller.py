"""Who runs the command."""

from joulebook.core.caller import author, login_name

__all__ = ["author", "login_name"]
