"""What is told to others: alerts, events, mail and the reports that were kept."""

import secrets

from sqlalchemy import Connection, Float, Index, LargeBinary, String, Table, event

from joulebook.store.schema.base import key, metadata, optional, required, row_id

alerts = Table(
    "alerts",
    metadata,
    row_id(),
    required("attempt", String),
    required("job_row"),
    required("kind", String),
    required("raised_s"),
    optional("user", String),
    optional("array", String),
    optional("mail_key", String),
    optional("mailed_s"),  # NULL where an earlier mail about its array stands for it
    optional("grace_s", Float),
    Index(None, "attempt"),
    Index(None, "user", "mailed_s"),
)

webhook_calls = Table(
    "webhook_calls",
    metadata,
    row_id(),
    required("body", LargeBinary),
    required("created_s"),
    required("due_s"),
    required("attempts"),
    Index(None, "due_s"),
)


events = Table(
    "events",
    metadata,
    row_id(),
    required("time_s"),
    required("kind", String),
    optional("user", String),
    optional("account", String),
    required("data", LargeBinary),  # a JSON object
    Index(None, "time_s"),
    # Otherwise SQLite would use an id again once the table is empty, and a client that resumes would miss events.
    sqlite_autoincrement=True,
)


# A row outlives its mail, so that its key is never sent twice. The content goes when the mail does.
outbox = Table(
    "outbox",
    metadata,
    key("key", String),
    required("recipient", String),  # a user or an address
    required("created_s"),
    optional("content", LargeBinary),
    optional("due_s"),  # NULL once it was sent or given up
    required("attempts"),
    optional("sent_s"),
    optional("problem", String),
    Index(None, "due_s"),
)

kept_reports = Table(
    "kept_reports",
    metadata,
    key("user", String),
    key("since_s"),
    key("until_s"),
    required("data", LargeBinary),
    Index(None, "until_s"),
)

unsubscribed = Table("unsubscribed", metadata, key("recipient", String), key("topic", String), required("since_s"))

link_secret = Table("link_secret", metadata, key("secret", String))


@event.listens_for(link_secret, "after_create")
def _make_secret(table: Table, connection: Connection, **_: object) -> None:
    """Made with the database, so that signing a link never needs a write."""
    connection.execute(table.insert().values(secret=secrets.token_hex(32)))
