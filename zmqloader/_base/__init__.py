"""Helpers that any layer may use. They import nothing else of zmqloader."""
