"""This package finds the generators that a job draws from, and seeds them.

Every worker starts with a copy of each generator, so without reseeding all would draw the same
numbers. A generator's seed is hashed from its name, which must be the same in every process.

- seeder.py seeds the generators for a batch or a sample, and restores them in a trainer.
- search.py finds and names the generators, including those that are made later.
- watchlist.py notices when an object gets a new attribute or item, which may be a generator.
- process_ids.py tells whether the key of such an item is the id of the process.
- containers.py tells which items of a long container are worth searching.
- scan.py tells quickly whether a large amount of data holds any generator.
- libraries.py finds the generators in the globals and classes of installed packages.
- first_use.py puts off a generator's seeding until it is used, so that thousands cost little.
"""
