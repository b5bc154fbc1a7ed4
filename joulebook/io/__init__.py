"""Files, tables, HTTP and secrets: how bytes get in and out."""
