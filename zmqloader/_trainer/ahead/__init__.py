"""Plans the reads from stores that lie on a server. No batch depends on anything here.

- route.py describes which samples a rank will read, if its sampler can say so.
- footprint.py estimates how many bytes those samples take to fetch.
- plan.py divides the epoch into turns, and says what each host should fetch next.
- advice.py warns of an order that does not suit the cache.
"""
