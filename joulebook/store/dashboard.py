"""What the dashboard reads beside the footprints: which days have data, and the nodes' power."""

from sqlalchemy import Connection, Float, cast, func, select

from joulebook.core.units import DAY_S, SLOT_S
from joulebook.store.ledger import IN_PARTS
from joulebook.store.schema.jobs import rollups
from joulebook.store.schema.ledger import books, node_days
from joulebook.store.schema.samples import nodes
from joulebook.store.visibility import Visibility, visible


def last_day_s(connection: Connection, visibility: Visibility, now_s: float) -> int | None:
    """The latest day so far of which there is anything to see."""
    of_jobs = select(rollups.c.day_s).where(rollups.c.day_s <= int(now_s), visible(visibility, rollups))
    days_s = [connection.scalar(of_jobs.order_by(rollups.c.day_s.desc()).limit(1))]
    if visibility.everything:
        days_s.append(connection.scalar(select(func.max(node_days.c.day_s)).where(node_days.c.day_s <= int(now_s))))
    return max((day_s for day_s in days_s if day_s is not None), default=None)


def slot_watts(connection: Connection, since_s: int, until_s: int, most_rows: int) -> dict[int, float]:
    """The sampled nodes' mean power by slot, over the latest days that fit in `most_rows` of the books, or one day."""
    # The last slot is left out, and so is any that is still in parts, since they may be filling.
    last_s = connection.scalar(select(func.max(books.c.slot_s)).where(books.c.slot_s.between(since_s, until_s)))
    if last_s is None:
        return {}
    node_count = connection.scalar(select(func.count()).select_from(nodes)) or 1
    days = max(most_rows * SLOT_S // (node_count * DAY_S), 1)
    during = books.c.slot_s.between(max(since_s, last_s - days * DAY_S), last_s - 1)
    in_parts = select(books.c.slot_s).where(IN_PARTS)
    # Each node's energy is over the time for which it was sampled, which may be a small part of the slot.
    watts = cast(books.c.metered_mj + books.c.modelled_mj, Float) / books.c.covered_ms
    query = select(books.c.slot_s, func.sum(watts)).where(books.c.slot_s.not_in(in_parts))
    # Naming the nodes lets each one's rows be read in a run, by the table's own key.
    query = query.where(books.c.node_id.in_(select(nodes.c.id)), during, books.c.covered_ms > 0)
    return dict(connection.execute(query.group_by(books.c.slot_s)).all())


def days_with_jobs(connection: Connection, user: str | None) -> list[int]:
    """Of this user, or of anyone."""
    query = select(rollups.c.day_s).distinct()
    return list(connection.scalars(query if user is None else query.where(rollups.c.user == user)))
