"""Thin Temporal wrappers around `payonce.service`. Each is safe to run twice, since PostgreSQL decides."""
