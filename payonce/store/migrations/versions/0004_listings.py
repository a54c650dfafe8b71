"""The search indexes that hold a state, moved to a narrow table of their own."""

from payonce.store.schema import run_sql_beside

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    run_sql_beside(__file__)
