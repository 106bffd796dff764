"""Turn a request into token ids."""
