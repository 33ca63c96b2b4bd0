"""Joins a network's `prefill` and `step` to sampling and beam search, for one batch."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from synth_flax.decoding.beam_search import beam_search
from synth_flax.decoding.sampling import DecodeConfig, Progress, Sampler, State
from synth_flax.errors import UserError
from synth_flax.layers.block import BlockCache, BlockState
from synth_flax.layers.cross_attention import Memory
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.layers.stack import States
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.shapes import unscanned

DEFAULT_CONTINUATION = 200
# A model whose layers are all local reads a long prompt in chunks of this many tokens.
PREFILL_CHUNK = 256


def new_token_limit(network: Network, config: DecodeConfig) -> int:
    """The most tokens that may follow any prompt.

    A language model that samples goes on past its context by refilling its cache.
    """
    is_language_model, context = "encoder" not in network.sides, network.config.context("decoder")
    default = DEFAULT_CONTINUATION if is_language_model else network.config.max_target_length
    asked = config.max_new_tokens or default
    if context is None or (is_language_model and config.beam_size == 1):
        return asked
    return min(asked, context)


class Report(NamedTuple):
    """What the host reads between the steps of a stream."""

    progress: Progress
    is_unfinished: Any
    can_step: Any


@dataclasses.dataclass(frozen=True)
class Generation:
    """Continues a batch's `inputs` where its `weights` are true. Its `numbers` seed the rows.

    `run` writes all the tokens in one program. A stream calls `fill_cache` and `advance` in turn.
    """

    network: Network
    config: DecodeConfig
    end_ids: tuple[int, ...]
    new_tokens: int

    def __post_init__(self) -> None:
        if keys := ", ".join(self.config.unsupported):
            raise UserError(
                f"the model's generation settings have {keys}, which cannot be honoured; "
                "set decode.unsupported= to generate without them"
            )

    def run(self, variables: Variables, batch: Batch) -> jax.Array:
        if self.config.beam_size > 1:
            return self._search(variables, batch)
        return self._sampler(variables, batch).run()

    def fill_cache(
        self, variables: Variables, batch: Batch, progress: Progress | None
    ) -> tuple[Report, State]:
        sampler = self._sampler(variables, batch)
        return _reported(sampler, sampler.fill_cache(progress or sampler.start()))

    def advance(
        self, variables: Variables, batch: Batch, state: State, steps: int
    ) -> tuple[Report, State]:
        sampler = self._sampler(variables, batch)
        return _reported(sampler, sampler.advance(state, steps))

    def _sampler(self, variables: Variables, batch: Batch) -> Sampler:
        apply = self._applier(variables)
        memory = apply(batch, method="encode")

        # The memory is carried with the states, so that a stream encodes its source only once.
        def prefill(tokens: jax.Array, valid: jax.Array) -> tuple[jax.Array, Any]:
            logits, states = self._prefill(apply, batch, tokens, valid, memory)
            return logits, (states, memory)

        def step(tokens: jax.Array, carried: Any) -> tuple[jax.Array, Any]:
            logits, states = apply(tokens, *carried, method="step")
            return logits, (states, carried[1])

        key = jax.random.key(self.config.seed)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["numbers"])
        prompts, lengths = _prompts(batch)
        settings = self.config, self.new_tokens, self._slots(batch), self.end_ids
        return Sampler(prefill, step, prompts, lengths, keys, *settings)

    def _search(self, variables: Variables, batch: Batch) -> jax.Array:
        apply = self._applier(variables)
        memory = apply(batch, method="encode")
        # The projected memory never changes, so it stays out of the cache that beams reorder.
        projected: list[Any] = []

        def prefill(tokens: jax.Array, valid: jax.Array) -> tuple[jax.Array, list[BlockCache]]:
            logits, states = self._prefill(apply, batch, tokens, valid, memory)
            projected[:] = [state.memory for state in states]
            return logits, [state.cache for state in states]

        def step(tokens: jax.Array, caches: list[BlockCache]) -> tuple[jax.Array, list[BlockCache]]:
            states = tuple(map(BlockState, caches, projected))
            logits, states = apply(tokens, states, memory, method="step")
            return logits, [state.cache for state in states]

        limits: dict[str, Any] = {"max_new_tokens": self.new_tokens, "end_ids": self.end_ids}
        limits["capacity"] = self._slots(batch)
        return beam_search(prefill, step, *_prompts(batch), config=self.config, **limits)

    def _applier(self, variables: Variables) -> Any:
        return functools.partial(unscanned(self.network).apply, unstack_layers(variables))

    def _slots(self, batch: Batch) -> int:
        """The cache is as small as it can be, since every step reads it and beams reorder it."""
        needed = batch["inputs"].shape[1] + self.new_tokens - 1
        return min(needed, self.network.config.context("decoder") or needed)

    def _prefill(
        self, apply: Any, batch: Batch, tokens: jax.Array, valid: jax.Array, memory: Memory | None
    ) -> tuple[jax.Array, States]:
        """A local model reads a long prompt in chunks, so its memory does not grow with it."""
        config, size, first = self.network.config, PREFILL_CHUNK, tokens.shape[1]
        if config.is_windowed("decoder"):
            # Chunks save no memory until the ring cache is full.
            first = max(size, max(config.windows("decoder")) + config.sinks)
        start: tuple[jax.Array, States]
        start = apply(
            tokens[:, :first], valid[:, :first], memory, self._slots(batch), method="prefill"
        )
        if tokens.shape[1] <= first:
            return start
        padding = (0, 0), (0, (first - tokens.shape[1]) % size)
        rest = [jnp.pad(x[:, first:], padding) for x in (tokens, valid)]

        def read_chunk(number: jax.Array, before: tuple[jax.Array, States]) -> Any:
            chunk = [jax.lax.dynamic_slice_in_dim(x, number * size, size, axis=1) for x in rest]
            logits, states = apply(*chunk, before[1], memory, method="extend")
            # A row that ended in an earlier chunk keeps the logits that it got there.
            return jnp.where(chunk[1][:, :1], logits, before[0]), states

        return jax.lax.fori_loop(0, -(-rest[1].sum(1).max() // size), read_chunk, start)


def _prompts(batch: Batch) -> tuple[jax.Array, jax.Array]:
    # A row of padding gets a prompt of one token.
    return batch["inputs"], batch["weights"].sum(1).clip(1)


def _reported(sampler: Sampler, state: State) -> tuple[Report, State]:
    progress, _ = state
    return Report(progress, sampler.is_unfinished(progress), sampler.can_step(progress)), state
