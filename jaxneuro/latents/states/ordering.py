"""The canonical order of states: by ascending total rate, as far as the model's symmetry allows."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int


def canonical_order(
    total_rates: Float[Array, " state"],
    traits: Float[Array, "state trait"],
    links: Float[Array, "state state"],
) -> Int[Array, " state"]:
    """A permutation that sorts the states without changing the model.

    Args:
        total_rates: What to sort by.
        traits: Settings of single states, such as fixed weights or priors.
        links: Settings of pairs of states, such as structural zeros.
    """
    states = jnp.arange(len(total_rates))

    def is_symmetry(order: Int[Array, " state"]) -> Bool[Array, ""]:
        return (traits[order] == traits).all() & (links[order][:, order] == links).all()

    # A ring of states has no two that can swap, but it can turn.
    turns = (states[:, None] + states[None]) % len(states)
    turn = turns[jnp.where(jax.vmap(is_symmetry)(turns), total_rates, jnp.inf).argmin()]

    # States that can swap form classes. Each class is sorted within the places that it holds.
    classes = _can_swap(traits, links).argmax(-1)
    places = jnp.argsort(classes, stable=True)
    return turn[states.at[places].set(jnp.lexsort((total_rates[turn], classes)))]


def _can_swap(
    traits: Float[Array, "state trait"], links: Float[Array, "state state"]
) -> Bool[Array, "state state"]:
    same = jnp.eye(len(links), dtype=bool)
    involved = same[:, None] | same[None]
    alike_to_others = (links[:, None] == links[None]) & (links.T[:, None] == links.T[None])
    own = jnp.column_stack([traits, jnp.diagonal(links)])
    alike = (own[:, None] == own[None]).all(-1) & (links == links.T)
    return alike & (alike_to_others | involved).all(-1)
