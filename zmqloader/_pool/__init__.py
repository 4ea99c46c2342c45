"""Worker processes, and the server that lends them to trainers. Imports no torch."""
