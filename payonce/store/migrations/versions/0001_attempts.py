"""Orders, attempts and all that is recorded about them."""

from payonce.store.schema import run_sql_beside

revision = "0001"
down_revision = None


def upgrade() -> None:
    run_sql_beside(__file__)
