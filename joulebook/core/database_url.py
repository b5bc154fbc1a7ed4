"""Tells a PostgreSQL URL from a path, and names it without its password."""

import re

from joulebook.core.errors import UsageError

# Near misses count too, or a mistyped URL would become a file's name, with the password in it.
_MEANT = re.compile(r"\s*postgres(ql)?(\+\w+)?:|(.*\s)?(password|dbname|host)=", re.IGNORECASE)
_URL = re.compile(
    r"postgres(?:ql)?(?:\+psycopg)?://(?P<rest>(?:(?P<user>[^:@/?]*)(?::[^@/?]*)?@)?"
    r"(?P<place>(?>(?:(?:\[[^]@/]*\]|[^:@/?,[]*)(?::\d*)?,?)*)(?:/[^@?]*)?)(?:\?[^@]*)?)",
    re.IGNORECASE,
)
FORM = (
    "A database's URL looks like postgresql://USER@HOST:PORT/NAME. In a password, write @ / ? % & and a space as "
    "%40 %2F %3F %25 %26 and %20, or better, name a file that holds it with password_file under [store]."
)


def is_postgresql(location: str) -> bool:
    return _MEANT.match(location) is not None


def libpq_url(location: str) -> str:
    return f"postgresql://{_parts(location)['rest']}"


def shown_location(location: str) -> str:
    """A URL loses its password, and its parameters, which can hold one too."""
    if not is_postgresql(location):
        return location
    parts = _parts(location)
    return f"postgresql://{parts['user'] + '@' if parts['user'] else ''}{parts['place']}"


def _parts(location: str) -> re.Match[str]:
    parts = _URL.fullmatch(location.strip())
    if parts is None or "=" in parts["place"] or not parts["rest"].isprintable():
        raise UsageError(f"the database's URL cannot be read. {FORM}")
    return parts
