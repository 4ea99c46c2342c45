"""Starts, runs, watches and replaces worker processes, for a trainer or a pool."""
