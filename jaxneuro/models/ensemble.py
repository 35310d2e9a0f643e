"""Several fits of one model, which predict together."""

from typing import Any, NoReturn

import jax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxneuro.data.trials import Trials
from jaxneuro.models.protocol import Model, checked


class Ensemble(Model):
    """The mean prediction of a model over parameters with a leading axis, such as restarts'.

    Its members' latents lie in different bases, so only their predictions are averaged.
    """

    member: Model

    def check(self, data: Trials, params: Any = None) -> None:
        first = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), params)
        self.member.check(data, first)

    def check_params(self, params: Any) -> None:
        self.member.check_params(params)

    @checked
    def predict(
        self, params: Any, data: Trials, *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "trial time neuron"]:
        def add(total: Array, member: Any) -> tuple[Array, None]:
            return total + self.member.predict(member, data, key=key), None

        return jax.lax.scan(add, 0 * data.counts, params)[0] / len(jax.tree.leaves(params)[0])

    def init(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An Ensemble is not fitted. Fit its member, with jn.fit_restarts.")

    step = init
