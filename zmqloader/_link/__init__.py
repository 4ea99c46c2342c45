"""Finds pools and connects to them."""
