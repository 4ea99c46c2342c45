"""Saves a loader's place, goes on from a saved state, and makes a past batch again."""
