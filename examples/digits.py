"""Classify scikit-learn's digits with Flax NNX, using `nag` in an `optax.chain`."""

import argparse
from collections.abc import Sequence

import jax
import numpy as np
import optax
from flax import nnx
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import nag_jax

BATCH_SIZE = 64


def main(argv: Sequence[str] | None = None) -> float:
    """Return the accuracy on the held-out quarter of the images."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args(argv).epochs

    images, labels = load_digits(return_X_y=True)
    images, test_images, labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels, random_state=0, stratify=labels
    )
    batches = len(images) // BATCH_SIZE

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs), nnx.relu, nnx.Linear(64, 10, rngs=rngs)
    )
    graph, params = nnx.split(model)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.add_decayed_weights(1e-4),
        nag_jax.nag(optax.cosine_decay_schedule(0.2, epochs * batches), momentum=0.9),
    )
    state = optimizer.init(params)

    def loss(params: nnx.State, images: Array, labels: Array) -> Array:
        logits = nnx.merge(graph, params)(images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @jax.jit
    def step(
        params: nnx.State, state: optax.OptState, images: Array, labels: Array
    ) -> tuple[nnx.State, optax.OptState]:
        grads = jax.grad(loss)(params, images, labels)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    rng = np.random.default_rng(0)
    for _ in range(epochs):
        order = rng.permutation(len(images))[: batches * BATCH_SIZE]
        for batch in order.reshape(batches, BATCH_SIZE):
            params, state = step(params, state, images[batch], labels[batch])

    # `params` hold the look-ahead point; the trained weights are `eval_params`.
    nnx.update(model, nag_jax.eval_params(state, params))
    accuracy = float(np.mean(model(test_images).argmax(-1) == test_labels))
    print(f"Test accuracy after {epochs} epochs: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
