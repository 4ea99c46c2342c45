"""Turns indices into a batch. It runs in a worker, or in a trainer that has none."""
