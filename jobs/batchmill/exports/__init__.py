"""Write results as a file or a table."""
