"""LitData, set up as its README advises."""

from functools import partial

from litdata import StreamingDataLoader, StreamingDataset, TokensLoader, optimize
from litdata.streaming import downloader
from workload import BATCH_SIZE, SHARD_BYTES, TOKENS, WORKERS, Jpegs, main, stack_rows, token_rows

WRITING = {"num_workers": 1, "start_method": "fork", "verbose": False}
# Its fastest downloader refuses a server without TLS, and has no public setting for that.
downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True


def all_jpegs(count, photos):
    yield from Jpegs(photos, count)


def write_jpegs(folder, photos, count):
    optimize(partial(all_jpegs, photos=photos), [count], folder, chunk_bytes=SHARD_BYTES, **WRITING)


def write_tokens(folder, count):
    tokens = SHARD_BYTES // 2
    optimize(token_rows, [count], folder, chunk_size=tokens, item_loader=TokensLoader(), **WRITING)


def make_loader(kind, url, cache, seed, crop, variant, **_):
    if kind == "jpeg":
        # It would choose this batch_decode itself for its own type of JPEG.
        reading = {"batch_decode": 0, "transform": lambda s: {**s, "image": crop(s["image"])}}
        loading = {}
    else:
        reading = {"item_loader": TokensLoader(block_size=TOKENS)}
        loading = {"collate_fn": stack_rows}
    dataset = StreamingDataset(url, cache, shuffle=True, seed=seed, **reading)
    return StreamingDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=WORKERS, backend=variant, **loading
    )


if __name__ == "__main__":
    main({"jpeg": write_jpegs, "tokens": write_tokens}, make_loader)
