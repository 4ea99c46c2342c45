"""One module for each layout of input files. They do not import each other."""
