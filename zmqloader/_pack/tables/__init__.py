"""Reads CSV, TSV and JSON Lines tables."""
