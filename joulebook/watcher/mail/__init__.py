"""Mail: a durable outbox and its delivery, and the reports that are sent through it each period."""
