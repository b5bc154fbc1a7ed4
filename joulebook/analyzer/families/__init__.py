"""Looks at each user's repeated work as a whole: its history and its problems."""

from joulebook.analyzer.families.gather import families

__all__ = ["families"]
