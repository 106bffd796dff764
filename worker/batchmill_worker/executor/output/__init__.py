"""Turn tokens into text."""
