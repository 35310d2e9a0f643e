"""How a linear predictor becomes a distribution of what is recorded. Each family is one file."""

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
    likelihood = FAMILIES.get(family) if isinstance(family, str) else family
    if not isinstance(likelihood, Likelihood):
        raise ValueError(
            f"family must be one of {tuple(FAMILIES)}, or a jn.Likelihood, not {family!r}."
        )
    return replace(likelihood, bin_width=bin_width, link=link)
