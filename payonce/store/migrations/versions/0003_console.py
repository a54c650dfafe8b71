"""Console sessions, and the indexes for search."""

from payonce.store.schema import run_sql_beside

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    run_sql_beside(__file__)
