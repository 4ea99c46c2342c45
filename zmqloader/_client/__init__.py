"""Finds pools and talks to them."""
