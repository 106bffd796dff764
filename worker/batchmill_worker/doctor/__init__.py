"""The checks of `batchmill doctor`. All native code runs in executor processes."""
