"""Start the executor process on its devices, and keep it running."""
