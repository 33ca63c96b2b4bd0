"""Joins a network's `prefill` and `step` to sampling and beam search, for one batch."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from synth_flax.decoding.beam_search import beam_search
from synth_flax.decoding.sampling import DecodeConfig, Progress, Sampler, State
from synth_flax.errors import UserError
from synth_flax.layers.block import BlockCache, BlockState, Memory
from synth_flax.layers.layer_groups import unstack_layers
from synth_flax.layers.stack import States
from synth_flax.models.networks import Batch, Network, Variables
from synth_flax.models.shapes import unscanned

DEFAULT_CONTINUATION = 200


def new_token_limit(network: Network, config: DecodeConfig, prompt_length: int) -> int:
    """Only a language model that samples goes on past its maximum length."""
    if config.beam_size == 1 and "encoder" not in network.sides:
        return config.max_new_tokens or DEFAULT_CONTINUATION
    room = network.config.max_target_length - prompt_length + 1
    return min(config.max_new_tokens or room, room)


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

        key, capacity = jax.random.key(self.config.seed), self.network.config.max_target_length
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch["numbers"])
        limits = self.new_tokens, capacity, self.end_ids
        return Sampler(prefill, step, *_prompts(batch), keys, self.config, *limits)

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
        return beam_search(prefill, step, *_prompts(batch), config=self.config, **limits)

    def _applier(self, variables: Variables) -> Any:
        return functools.partial(unscanned(self.network).apply, unstack_layers(variables))

    def _prefill(
        self, apply: Any, batch: Batch, tokens: jax.Array, valid: jax.Array, memory: Memory | None
    ) -> tuple[jax.Array, States]:
        # Each step reads the cache and beams reorder it, so it has only the slots that get filled.
        slots = batch["inputs"].shape[1] + self.new_tokens - 1
        logits, states = apply(tokens, valid, memory, method="prefill")
        return logits, tuple(
            state._replace(
                cache=state.cache._replace(attention=state.cache.attention.shortened(slots))
            )
            for state in states
        )


def _prompts(batch: Batch) -> tuple[jax.Array, jax.Array]:
    # A row of padding gets a prompt of one token.
    return batch["inputs"], batch["weights"].sum(1).clip(1)


def _reported(sampler: Sampler, state: State) -> tuple[Report, State]:
    progress, _ = state
    return Report(progress, sampler.is_unfinished(progress), sampler.can_step(progress)), state
