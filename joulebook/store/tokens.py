"""Tokens, one-time sign-in links, and the browsers' sessions that those become."""

import hashlib
import secrets
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict
from sqlalchemy import Connection, or_, select

from joulebook.core.wire import Role, SignInLink, sign_in_link
from joulebook.store.schema.site import sessions, tokens
from joulebook.store.sql import fields_of, has_rows, read_note, write_note

PREFIX = "jb_"
# In `revoked_s`: a restore could not tell whether the token was revoked.
SUSPENDED_S = -1
_URL_NOTE = "served_url"


class Token(Struct, frozen=True, gc=False):
    id: int
    role: Role
    user: str | None
    nodes: str | None  # a host list; None: any node
    created_s: int
    expires_s: int | None
    revoked_s: int | None
    cluster: str | None = None  # the only one that it may send for
    listed_admin: str | None = None  # It holds only while this user is in `admins`.

    def state(self, now_s: float) -> str:
        if self.revoked_s is not None:
            return "suspended" if self.revoked_s == SUSPENDED_S else "revoked"
        return "expired" if self.expires_s is not None and now_s >= self.expires_s else "valid"


_SELECT = fields_of(tokens, Token.__struct_fields__)


def create_token(
    connection: Connection,
    role: Role,
    now_s: float,
    *,
    user: str | None = None,
    nodes: str | None = None,
    cluster: str | None = None,
    expires_s: int | None = None,
    listed_admin: str | None = None,
) -> str:
    """Returns the secret, which cannot be had again."""
    secret = f"{PREFIX}{secrets.token_urlsafe(32)}"
    row = {"role": role, "user": user, "nodes": nodes, "created_s": int(now_s), "expires_s": expires_s}
    connection.execute(
        tokens.insert(), row | {"cluster": cluster, "listed_admin": listed_admin, "sha256": hash_of(secret)}
    )
    return secret


def hash_of(secret: str) -> str:
    # A secret has 256 random bits, so a salt or a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def find_token(connection: Connection, secret: str) -> Token | None:
    row = connection.execute(_SELECT.where(tokens.c.sha256 == hash_of(secret))).first()
    return None if row is None else Token(*row)


def all_tokens(connection: Connection) -> list[Token]:
    return [Token(*row) for row in connection.execute(_SELECT.order_by(tokens.c.id))]


def revoked_ids(connection: Connection) -> frozenset[int]:
    return frozenset(connection.scalars(select(tokens.c.id).where(tokens.c.revoked_s >= SUSPENDED_S)))


def revoke_token(connection: Connection, token_id: int, now_s: float) -> bool:
    """Whether there is such a token. One that is revoked already keeps its date."""
    own = tokens.c.id == token_id
    not_yet = or_(tokens.c.revoked_s.is_(None), tokens.c.revoked_s == SUSPENDED_S)
    connection.execute(tokens.update().where(own, not_yet).values(revoked_s=int(now_s)))
    return has_rows(connection, own)


def reinstate_tokens(connection: Connection, spans: Iterable[tuple[int, int]]) -> int:
    """The suspended ones with ids in these spans, ends included. Returns how many."""
    change = tokens.update().where(tokens.c.revoked_s == SUSPENDED_S).values(revoked_s=None)
    return sum(connection.execute(change.where(tokens.c.id.between(*span))).rowcount for span in spans)


class Grant(Struct, frozen=True, gc=False):
    """Who a link or a session signs in."""

    role: Role
    user: str | None
    token_id: int | None = None
    listed_admin: str | None = None  # It holds only while this user is in `admins`.


def create_link(connection: Connection, grant: Grant, expires_s: float) -> str:
    """Returns the link's code, which cannot be had again."""
    return _create(connection, grant, expires_s, is_link=True)


def issue_link(connection: Connection, grant: Grant, url: str | None, now_s: float, lasts_s: int) -> SignInLink:
    code = create_link(connection, grant, now_s + lasts_s)
    return SignInLink(url=sign_in_link(url, code), role=grant.role, user=grant.user, lasts_s=lasts_s)


def find_link(connection: Connection, code: str, now_s: float) -> Grant | None:
    return _find(connection, code, now_s, is_link=True)


def use_link(connection: Connection, code: str, now_s: float, lasts_s: float) -> str | None:
    """Ends the link, and returns the secret of a new session."""
    if (grant := find_link(connection, code, now_s)) is None:
        return None
    end_session(connection, code)
    return _create(connection, grant, now_s + lasts_s, is_link=False)


def find_session(connection: Connection, secret: str, now_s: float) -> Grant | None:
    return _find(connection, secret, now_s, is_link=False)


def end_session(connection: Connection, secret: str) -> None:
    connection.execute(sessions.delete().where(sessions.c.sha256 == hash_of(secret)))


def end_sessions_of(connection: Connection, user: str) -> int:
    """Their unused links too, and those that they opened as someone else. Returns how many there were."""
    theirs = or_(sessions.c.user == user, sessions.c.listed_admin == user)
    return connection.execute(sessions.delete().where(theirs)).rowcount


def expire_sessions(connection: Connection, now_s: float) -> None:
    connection.execute(sessions.delete().where(sessions.c.expires_s <= int(now_s)))


def note_served_url(connection: Connection, url: str) -> None:
    write_note(connection, _URL_NOTE, url)


def served_url(connection: Connection) -> str | None:
    """Where this database's watcher last served its pages."""
    return read_note(connection, _URL_NOTE)


def _create(connection: Connection, grant: Grant, expires_s: float, *, is_link: bool) -> str:
    secret = secrets.token_urlsafe(32)
    row = {"sha256": hash_of(secret), "is_link": is_link, "expires_s": int(expires_s)}
    connection.execute(sessions.insert(), asdict(grant) | row)
    return secret


def _find(connection: Connection, secret: str, now_s: float, *, is_link: bool) -> Grant | None:
    query = (
        select(sessions.c.role, sessions.c.user, sessions.c.token_id, sessions.c.listed_admin)
        .outerjoin(tokens, tokens.c.id == sessions.c.token_id)
        .where(sessions.c.sha256 == hash_of(secret), sessions.c.is_link == is_link, sessions.c.expires_s > int(now_s))
        .where(tokens.c.revoked_s.is_(None), or_(tokens.c.expires_s.is_(None), tokens.c.expires_s > int(now_s)))
    )
    row = connection.execute(query).first()
    return None if row is None else Grant(*row)
