"""Turns datasets on disk into stores."""
