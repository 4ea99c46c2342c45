"""Sends an epoch's tasks, receives its batches, and copies them to the device."""
