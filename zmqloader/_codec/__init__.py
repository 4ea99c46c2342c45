"""Turns batches and errors into bytes, and carries classes between processes."""
