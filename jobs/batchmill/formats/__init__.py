"""The files that batchmill reads and writes."""
