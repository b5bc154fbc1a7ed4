"""The site gets dates, and the books say what they were worked out with."""

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    pass
