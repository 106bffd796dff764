"""Queries: progress, results and statistics."""
