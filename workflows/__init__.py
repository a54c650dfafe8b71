"""Workflows decide only when to act. What may happen is decided in PostgreSQL, so a rerun cannot change an outcome."""
