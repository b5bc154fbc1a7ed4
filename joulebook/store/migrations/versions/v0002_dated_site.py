"""The site gets dates, and the books say what they were worked out with."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _name_the_meters()
    _keep_thinned_samples()
    _tie_rights_to_admins()
    _know_the_boots()


def _know_the_boots() -> None:
    op.add_column("batches", sa.Column("shift_ms", sa.BigInteger))
    op.create_table(
        "boots",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("boot_id", "node", "cluster")),
        sa.Column("clocks", sa.LargeBinary),
    )
    op.create_table(
        "node_aliases",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("node", "alias")),
        sa.Column("cluster", sa.String, nullable=False),
    )
    op.execute(
        "INSERT INTO boots (boot_id, node, cluster) SELECT boot_id, node, cluster FROM chunks "
        "UNION SELECT boot_id, node, cluster FROM batches WHERE NOT pending"
    )


def _keep_thinned_samples() -> None:
    op.add_column("books", sa.Column("basis", sa.BigInteger))
    op.add_column("books", sa.Column("original", sa.LargeBinary))
    op.create_table(
        "thinned_samples",
        sa.Column("node_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("day_s", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("summed_s", sa.BigInteger, nullable=False),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )


def _name_the_meters() -> None:
    op.execute("CREATE TABLE unnamed_readings AS SELECT * FROM facility_readings")
    op.drop_table("facility_readings")
    op.create_table(
        "facility_readings",
        sa.Column("meter", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("start_s", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("end_s", sa.BigInteger, nullable=False),
        sa.Column("energy_j", sa.Float, nullable=False),
    )
    op.execute("INSERT INTO facility_readings SELECT meter, 'main', start_s, end_s, energy_j FROM unnamed_readings")
    op.drop_table("unnamed_readings")


def _tie_rights_to_admins() -> None:
    for table in ("tokens", "sessions"):
        op.add_column(table, sa.Column("listed_admin", sa.String))
    # Nothing says on whose rights these rest, so their users sign in again.
    op.execute("UPDATE sessions SET expires_s = 0 WHERE token_id IS NULL")
