"""The benchmarks' MLP in JAX with optax, from the same weights and batches, with the whole step under `jit`."""

from functools import partial
from typing import Any

import jax
import optax
from torch import nn

from benchmarks.workload import Batch, optimizer_for


def use_one_thread_and_cache(folder: str) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _loss(layers: Any, inputs: Any, labels: Any) -> Any:
    for weight, bias in layers[:-1]:
        inputs = jax.nn.relu(inputs @ weight + bias)
    weight, bias = layers[-1]
    return optax.softmax_cross_entropy_with_integer_labels(inputs @ weight + bias, labels).mean()


class JaxLoop:
    def __init__(self, network: nn.Module, batches: list[Batch]) -> None:
        options = optimizer_for(network).defaults
        optimizer = optax.adamw(options["lr"], *options["betas"], options["eps"], weight_decay=options["weight_decay"])
        linear = [each for each in network.modules() if isinstance(each, nn.Linear)]
        arrays = [(each.weight.detach().T.numpy(), each.bias.detach().numpy()) for each in linear]
        self._layers = jax.tree.map(jax.numpy.array, arrays)
        self._state = optimizer.init(self._layers)
        self._batches = [jax.device_put((inputs.numpy(), labels.int().numpy())) for inputs, labels in batches]

        @partial(jax.jit, donate_argnums=(0, 1))
        def step(layers: Any, state: Any, inputs: Any, labels: Any) -> Any:
            loss, gradients = jax.value_and_grad(_loss)(layers, inputs, labels)
            updates, state = optimizer.update(gradients, state, layers)
            return optax.apply_updates(layers, updates), state, loss

        self._step = step

    def train(self, start: int, stop: int) -> float:
        """Returns the last loss. Like the plain loop, it logs nothing."""
        layers, state = self._layers, self._state
        for inputs, labels in self._batches[start:stop]:
            layers, state, loss = self._step(layers, state, inputs, labels)
        self._layers, self._state = layers, state
        return float(loss)
