"""Keeps other people's text from acting on a terminal, or from failing as it is written."""

import re

# C0 and C1 controls, line separators, and the marks that reorder the text around them.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text on one line, with each control character written as its escape."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def encodable(text: str) -> str:
    """An argument or a file's name need not be UTF-8, and JSON must. What is not becomes a question mark."""
    return text.encode(errors="replace").decode()
