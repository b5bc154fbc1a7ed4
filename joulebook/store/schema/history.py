"""What the site was like, and when. None of these expire. A span that has not ended lasts until OPEN_END_S."""

from sqlalchemy import Index, LargeBinary, String, Table

from joulebook.store.schema.base import key, metadata, optional, required

# Each account's parents, by the "manager" or by the "file" that the settings name. An account's first row holds for
# earlier time too, and its last outlasts it.
account_places = Table(
    "account_places",
    metadata,
    *(key(name, String) for name in ("source", "cluster", "account")),
    key("since_s"),
    optional("parent", String),
)

# What `listed_nodes` said of a node until that time, where it has changed since.
former_nodes = Table(
    "former_nodes",
    metadata,
    *(key(name, String) for name in ("cluster", "name")),
    key("until_s"),
    optional("info", LargeBinary),  # NULL where it was not listed
)

# What a sampled node's collector said of it until that time, where it has come back from a boot as another kind.
former_sizes = Table("former_sizes", metadata, key("node_id"), key("until_s"), required("info", LargeBinary))

# The time of which all jobs are known, from a watcher or from a listing. One cluster's spans never touch.
followed_spans = Table("followed_spans", metadata, key("cluster", String), key("since_s"), required("until_s"))

# When the manager said that a node was powered down.
off_spans = Table(
    "off_spans",
    metadata,
    *(key(name, String) for name in ("cluster", "name")),
    key("since_s"),
    required("until_s"),
    Index(None, "until_s"),
)

# The sampled nodes' boots. A node is taken to be off from one boot's last sample to the next boot.
boot_spans = Table(
    "boot_spans",
    metadata,
    key("node_id"),
    key("boot_id", String),
    required("booted_s"),
    required("last_s"),
    optional("off_since_s"),  # the `last_s` of the boot before
    Index(None, "booted_s"),
    Index(None, "node_id", "last_s"),
)
