"""Lists, reads and checks the files that are to be packed."""
