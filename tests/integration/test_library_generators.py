"""The generators inside real libraries are seeded, whatever the number of workers."""

import functools

import numpy as np
import pytest
import torch
from samples import Computed

from zmqloader import ZmqLoader


def compiled_sampler():
    from scipy.stats.sampling import DiscreteAliasUrn

    generators = list(map(np.random.default_rng, range(100)))
    urn = DiscreteAliasUrn(np.ones(10**5), random_state=generators[0])
    return Computed(8, lambda _: urn.rvs(4) + len(generators))


def cached_albumentations():
    import albumentations

    noise = functools.lru_cache(
        lambda: albumentations.Compose([albumentations.GaussNoise(p=1)], seed=5)
    )
    return Computed(8, lambda _: noise()(image=np.full((4, 4, 3), 99, np.uint8))["image"])


@pytest.mark.parametrize("make", [compiled_sampler, cached_albumentations])
def test_draws_neither_repeat_nor_depend_on_the_workers(make, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")

    def epochs(workers):
        torch.manual_seed(0)
        loader = ZmqLoader(make(), 2, num_workers=workers)
        return torch.cat([*loader, *loader])

    assert len((drawn := epochs(2)).unique(dim=0)) == 16
    assert torch.equal(drawn, epochs(0))
