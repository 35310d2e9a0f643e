"""How a linear predictor becomes a distribution of what is recorded. Each family is one file."""

import functools
from dataclasses import replace
from typing import Any

from jaxneuro.likelihoods.base import Likelihood
from jaxneuro.likelihoods.bernoulli import Bernoulli
from jaxneuro.likelihoods.gaussian import Gaussian
from jaxneuro.likelihoods.negative_binomial import NegativeBinomial
from jaxneuro.likelihoods.poisson import Poisson

type Family = str | Likelihood

FAMILIES: dict[str, Likelihood] = {
    "poisson": Poisson(),
    "negative_binomial": NegativeBinomial(),
    "bernoulli": Bernoulli(),
    "gaussian": Gaussian(),
}


def likelihood_of(family: Any, bin_width: float = 1.0, link: str = "exp") -> Likelihood:
    """What a model's `family=` stands for, in bins of this width."""
    if isinstance(family, Likelihood):
        return replace(family, bin_width=bin_width, link=link)
    if not (isinstance(family, str) and family in FAMILIES):
        raise ValueError(
            f"family must be one of {tuple(FAMILIES)}, or a jn.Likelihood, not {family!r}."
        )
    return _named(family, bin_width, link)


@functools.lru_cache
def _named(family: str, bin_width: float, link: str) -> Likelihood:
    """Every call of a model checks its family, and a module is slow to build."""
    return replace(FAMILIES[family], bin_width=bin_width, link=link)
