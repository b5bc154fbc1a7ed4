"""Tokens, sign-in links and sessions. Only the hash of each secret is kept."""

from sqlalchemy import Boolean, Index, String, Table

from joulebook.store.schema.base import key, metadata, optional, required, row_id

tokens = Table(
    "tokens",
    metadata,
    row_id(),
    required("sha256", String),
    required("role", String),
    optional("user", String),
    optional("nodes", String),  # a host list
    optional("cluster", String),
    required("created_s"),
    optional("expires_s"),
    optional("revoked_s"),
    Index(None, "sha256", unique=True),
    Index(None, "revoked_s"),
)


# Sign-in links, and the browsers' sessions that they become.
sessions = Table(
    "sessions",
    metadata,
    key("sha256", String),
    required("is_link", Boolean),
    required("role", String),
    optional("user", String),
    optional("token_id"),  # the token that asked for the link, with which it ends
    required("expires_s"),
)
