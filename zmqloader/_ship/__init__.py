"""Sends a job, and the user's own modules, to workers in other interpreters."""
