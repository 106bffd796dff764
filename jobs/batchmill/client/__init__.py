"""The Python interface for producers, which the command line calls too."""
