"""Records of flat vectors and scalars, which every layer of a step shares."""

from typing import Annotated, Any, NamedTuple

import jax.numpy as jnp
from jax import Array

Number = Annotated[Array, "a real scalar"]
Counter = Annotated[Array, "an int32 scalar"]
Flag = Annotated[Array, "a boolean scalar"]


class Evaluation(NamedTuple):
    """The loss and gradient at the point received, which may not be the one asked."""

    params: Array
    loss: Array
    gradient: Array
    loss_changed: Array  # The caller says that the data were resampled.
    unaltered: Array  # The gradient is known to have passed no earlier link.


class Precision(NamedTuple):
    """Machine epsilons, and how many parameters there are without the padding."""

    each: Array | float  # Of each parameter.
    params: float  # The coarsest among them.
    loss: float
    size: int


def blank(record: Any, vector: Array, **given: Any) -> Any:
    """A record with zeros in the fields that are not given."""
    dtypes = {Number: vector.dtype, Counter: jnp.int32, Flag: bool}
    return record._make(
        given.get(name, jnp.zeros_like(vector))
        if kind is Array
        else jnp.asarray(given.get(name, 0), dtypes[kind])
        for name, kind in record.__annotations__.items()
    )
