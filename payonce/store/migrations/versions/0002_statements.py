"""Statements, their rows, and the totals that balances are read from."""

from payonce.store.schema import run_sql_beside

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    run_sql_beside(__file__)
