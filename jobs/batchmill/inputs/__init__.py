"""Make requests of a user's file."""
