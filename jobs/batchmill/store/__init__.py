"""The record of every job. All of batchmill's SQL is in this package.

A transaction that writes takes its locks in one order, which keeps PostgreSQL free of deadlocks:
workers, jobs, lanes (by id), then the completion counter.
"""
