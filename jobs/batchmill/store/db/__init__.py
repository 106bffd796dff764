"""Connections, tables, and what the two databases do differently."""
