"""The on-disk store, as docs/store-format.md specifies it."""
