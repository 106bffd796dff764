"""The record of every job. All of batchmill's SQL is in this package.

A transaction that writes takes its locks in one order, which keeps PostgreSQL free of deadlocks:
workers or batches, jobs (by id), partitions (by id), then the completion counter.
"""
