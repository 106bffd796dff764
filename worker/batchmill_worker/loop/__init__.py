"""The worker loop: claim jobs, keep track of them, and record what comes of them."""
