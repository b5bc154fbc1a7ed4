"""Splits a job script into simple commands and follows its variables, without running any of it.

It is no parser: here-documents and quoted text are read as commands too, so that it errs towards seeing too much.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from math import inf, prod
from typing import NamedTuple

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
PRINTERS = ("echo", "printf")

_SUBSTITUTION = r"\$\((?>(?:[^()]++|\([^()]*+\))*)\)|`[^`]*+`"
_TOKEN = re.compile(
    r"(?P<comment>#.*)|(?P<redirection>&>>?|\d?[<>]++&?)|(?P<operator>&&|\|\||\|&|[;&|()])|"
    rf"""(?>(?:\\.|"(?>(?:\\.|[^"\\]++)*)"|'[^']*+'|{_SUBSTITUTION}|\$\{{[^{{}}]*+\}}|\w++|[^\s;&|()<>])+)"""
)
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::?[-=]([^{}]*))?\})")
# Where a variable can change to a value that is written nowhere.
_ARITHMETIC = re.compile(r"\(\([^()\n]*+\)\)|\blet [^\n;]*+|\b\w++\+=")
_CHANGED = re.compile(r"\b([A-Za-z_]\w*+) *+(?:[-+*/]?=(?!=)|\+\+|--)")
_KEYWORDS = frozenset({"!", "{", "do", "elif", "else", "if", "then", "time"})
_SHELL = re.compile(r"#!.*\b(?:a|ba|da|k|z|t?c)?sh\b")
_MAX_DEPTH, _MAX_VALUES, _MAX_WORD = 4, 64, 4096


class Command(NamedTuple):
    words: list[str]  # without their quotes
    line: int
    overlaps: bool  # It is in the background, or in a pipeline.
    copies: float  # how many of it may run at once; inf where that cannot be counted


def is_shell(text: str) -> bool:
    return not text.startswith("#!") or bool(_SHELL.match(text[:256]))


class Shell:
    def __init__(self, text: str, unset: Collection[str] = ()) -> None:
        """`unset` are variables that the job will lack, so that their defaults count."""
        text = _VARIABLE.sub(lambda found: found[3] if found[2] in unset and found[3] else found[0], text)
        if not is_shell(text):  # In another language, the words of a call are still there between its punctuation.
            text = re.sub(r"""[][,"'()=]""", " ", text)
        found = [part for number, line in _lines(text) for part in _parts(line, number, 0)]
        self._values: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for words, _, _ in found:
            self._note_values(words)
        for sums in _ARITHMETIC.findall(text):
            for name in _CHANGED.findall(sums):
                self._values[name]["$?"] = None
        self.set_names = set(self._values)
        self.values = cache(self._expanded)
        self.commands = list(self._commands(found))

    def _expanded(self, word: str, depth: int = 0) -> list[str]:
        """All that the word can become. Variables that the script does not set are left in it."""
        word = re.sub(r"\$\(\(([^()]*)\)\)", _with_dollars, word) if "$((" in word else word
        for found in _VARIABLE.finditer(word):
            if own := self._values.get(name := found[1] or found[2]):
                if depth > _MAX_DEPTH or len(word) > _MAX_WORD:
                    break
                # As in N=${N:-8}, where the environment may have another value.
                usable = (f"$?{value}" if re.search(rf"\$\{{?{name}\b", value) else value for value in own)
                values: list[str] = []
                for value in usable:
                    values += self.values(word[: found.start()] + value + word[found.end() :], depth + 1)
                    if len(values) > _MAX_VALUES:
                        return [word]
                return values
        product = re.fullmatch(r"\$\(\( *(\d{1,6}(?: *\* *\d{1,6}){0,3}) *\)\)", word)
        return [str(prod(map(int, product[1].split("*")))) if product else word]

    def _note_values(self, words: list[str]) -> None:
        if words[:1] == ["for"] and words[2:3] == ["in"]:
            self._values[words[1]].update(dict.fromkeys(words[3:]))
        elif "read" in words[:3]:
            for name in words[words.index("read") + 1 :]:
                self._values[name]["$?"] = None
        for word in words:
            if found := ASSIGNMENT.fullmatch(word):
                self._values[found[1]][found[2]] = None
            elif word not in ("declare", "env", "export", "local", "readonly", "set") and not word.startswith("-"):
                break

    def _commands(self, parts: list[tuple[list[str], int, str]]) -> Iterator[Command]:
        # Where a whole block is put in the background, any command may be in it.
        has_blocks = any(end == "&" and words[:1] in ([], ["}"], ["done"], ["fi"]) for words, _, end in parts)
        loops: list[float] = []
        is_piped = False
        for words, line, end in parts:
            if words[:1] in (["for"], ["while"], ["until"]):
                loops.append(self._rounds(words))
            elif words[:1] == ["done"]:
                del loops[-1:]
            in_background = end == "&" or has_blocks
            if words:
                overlaps = in_background or is_piped or end in ("|", "|&")
                yield Command(self._split(words), line, overlaps, prod(loops[-8:]) if in_background else 1)
            is_piped = end in ("|", "|&")

    def _split(self, words: list[str]) -> list[str]:
        """With the words of variables such as MPI="mpirun -np 8" in their place."""
        split = []
        for word in words:
            values = self.values(word) if _VARIABLE.fullmatch(word) else []
            split += values[0].split() if len(values) == 1 and "$(" not in values[0] else [word]
        return split or words

    def _rounds(self, words: list[str]) -> float:
        if words[0] != "for" or words[2:3] != ["in"]:
            return inf
        listed = " ".join(self._split(words[3:]))
        if span := re.fullmatch(r"\{(\d{1,9})\.\.(\d{1,9})\}|\$\(seq (?:(\d{1,9}) )?(\d{1,9})\)", listed):
            return abs(int(span[2] or span[4]) - int(span[1] or span[3] or 1)) + 1
        return inf if re.search(r"[$*?{\[`]", listed) else max(len(listed.split()), 1)


def _with_dollars(found: re.Match[str]) -> str:
    return "$((" + re.sub(r"(?<![\w${])[A-Za-z_]\w*", r"${\g<0>}", found[1]) + "))"


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """With continued lines joined, under the number of their first."""
    begun: list[str] = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = line.removesuffix("\r")
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            begun.append(line[:-1])
        else:
            yield number - len(begun), "".join([*begun, line])
            begun = []


def _parts(text: str, line: int, depth: int) -> Iterator[tuple[list[str], int, str]]:
    """Each command's words, its line, and the operator that ends it. Those inside its words come after it."""
    raw: list[str] = []
    for token in [*_TOKEN.finditer(text), None]:
        if token and not token["operator"]:
            if not token["comment"] and (raw or token[0] not in _KEYWORDS):
                raw.append(">" if token["redirection"] and ">" in token[0] else token[0][:_MAX_WORD])
            continue
        words, end = [re.sub(r"""\\(.)|["']""", r"\1", word) for word in raw], token[0] if token else ""
        if words or end == "&":
            yield words, line, end
        for word in words if depth < _MAX_DEPTH else ():
            inner = [found.strip("$`") for found in re.findall(_SUBSTITUTION, word) if not found.startswith("$((")]
            if " " in re.sub(_SUBSTITUTION, "", word) and words[0] not in PRINTERS:
                inner = [found[2] if (found := ASSIGNMENT.fullmatch(word)) else word]
            for one in inner:
                yield from _parts(one, line, depth + 1)
        raw = []
