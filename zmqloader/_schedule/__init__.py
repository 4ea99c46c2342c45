"""Decides who makes which batch. Nothing here has a socket, a clock or a thread."""
