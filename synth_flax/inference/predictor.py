"""Runs a network over a collection of examples, and gives one result each, in their order."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from synth_flax.data import batching
from synth_flax.data.encoding import Pair, Shape
from synth_flax.data.examples import Examples
from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.decoding.beam_search import beam_search
from synth_flax.decoding.sampling import DecodeConfig, sample
from synth_flax.layers.block import BlockCache, BlockState
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.shapes import unscanned
from synth_flax.parallel import mesh as meshes
from synth_flax.parallel.hosts import with_progress

DEFAULT_CONTINUATION = 200
# Each bucket is one more program to compile.
BUCKETS = 2
# Keeps a pod's batch from overflowing the one device that its model is opened on.
DEVICE_TOKENS = 2**14


def generate_tokens(
    network: Network, config: DecodeConfig, eos_id: int, variables: Variables, batch: Batch
) -> jax.Array:
    """Continues `inputs` where `weights` is true. `numbers` seeds each row's sampling."""
    network = unscanned(network)
    run: Any = functools.partial(network.apply, unstack_layers(variables))
    prompts, lengths = batch["inputs"], batch["weights"].sum(1).clip(1)
    capacity = network.config.max_target_length
    new_tokens = new_token_limit(network, config, prompts.shape[1])
    # Each step reads the cache and beams reorder it, so it has only the slots that can be filled.
    slots = prompts.shape[1] + new_tokens - 1
    memory = run(batch, method="encode")
    # The projected memory never changes, so it stays out of the cache that beams reorder.
    projected: list[Any] = []

    def prefill(tokens: jax.Array, valid: jax.Array) -> tuple[jax.Array, list[BlockCache]]:
        logits, states = run(tokens, valid, memory, method="prefill")
        projected[:] = [state.memory for state in states]
        caches = [state.cache for state in states]
        return logits, [each._replace(attention=each.attention.shortened(slots)) for each in caches]

    def step(tokens: jax.Array, caches: list[BlockCache]) -> tuple[jax.Array, list[BlockCache]]:
        states = tuple(map(BlockState, caches, projected))
        logits, states = run(tokens, states, memory, method="step")
        return logits, [state.cache for state in states]

    arguments = (prefill, step, prompts, lengths)
    if config.beam_size > 1:
        return beam_search(
            *arguments,
            beam_size=config.beam_size,
            length_penalty=config.length_penalty,
            max_new_tokens=new_tokens,
            eos_id=eos_id,
        )
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(config.seed), batch["numbers"])
    return sample(
        *arguments, keys, config=config, max_new_tokens=new_tokens, capacity=capacity, eos_id=eos_id
    )


def new_token_limit(network: Network, config: DecodeConfig, prompt_length: int) -> int:
    """Only a language model that samples goes on past its maximum length."""
    if config.beam_size == 1 and "encoder" not in network.sides:
        return config.max_new_tokens or DEFAULT_CONTINUATION
    room = network.config.max_target_length - prompt_length + 1
    return min(config.max_new_tokens or room, room)


class Scores(NamedTuple):
    """By example: the summed loss in nats, and the likeliest first target, which is a label."""

    losses: Any
    first_choices: Any


def _score(network: Network, variables: Variables, batch: Batch) -> Scores:
    logits: Any = network.apply(variables, batch)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
    return Scores(losses.sum(1, where=batch["weights"]), logits[:, 0].argmax(-1))


class Predictor:
    """Every host must make the same calls; each reads its own rows, and gets all the results."""

    def __init__(self, network: Network, tokenizer: Tokenizer, mesh: Mesh, batch_size: int) -> None:
        self.network, self.tokenizer = network, tokenizer
        self.mesh, self.batch_size = mesh, batch_size
        jit = functools.partial(jax.jit, out_shardings=meshes.replicated(mesh))
        self._score = jit(_score, static_argnums=0)
        self._generate = jit(generate_tokens, static_argnums=(0, 1, 2))

    def score(self, variables: Variables, examples: Examples) -> Scores:
        function = functools.partial(self._score, self.network, variables)
        return self._map(function, examples, "scoring")

    def generate(
        self, variables: Variables, examples: Examples, config: DecodeConfig
    ) -> list[np.ndarray]:
        """The new ids after each example's decoder inputs, up to the first EOS."""
        eos = self.tokenizer.eos_id
        function = functools.partial(self._generate, self.network, config, eos, variables)
        tokens = self._map(function, examples, "generating")
        return [row[np.cumsum(row == eos) == 0] for row in tokens]

    def _map(self, function: Callable[[Batch], Any], examples: Examples, label: str) -> Any:
        lengths = examples.lengths(np.arange(len(examples)))
        longest = Shape(int(lengths[:, 0].max()), max(int(lengths[:, 1].max()), 1))
        shards = meshes.batch_shards(self.mesh)
        fitting = shards * max(DEVICE_TOKENS // max(longest), 1)
        size = -(-min(self.batch_size, len(examples), fitting) // shards) * shards
        shapes = batching.bucket_shapes(lengths, BUCKETS, longest)
        plans = batching.plan_buckets(lengths, size, shapes)
        rows, results = meshes.local_rows(self.mesh, size), []
        for plan in with_progress(plans, label):
            members = batching.own_rows(plan, rows)
            pairs: list[list[Pair]] = [examples.read(np.array(row, int)) for row in members]
            batch = batching.collate(pairs, plan.shape)
            batch["numbers"] = np.array([row[0] if row else 0 for row in members], np.int32)
            with jax.set_mesh(self.mesh):
                result = function(meshes.global_batch(self.mesh, batch, size))
            results.append(jax.device_get(result))
        # Only the last batch has rows of padding, and they come last.
        input_order = np.argsort([row[0] for plan in plans for row in plan.rows])
        return jax.tree.map(lambda *batches: np.concatenate(batches)[input_order], *results)
