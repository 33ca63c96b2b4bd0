"""A Llama with local attention in some heads, in PyTorch. It was written for transformers 5.27.

synth_flax copies this file into its exports and never imports it.

Each head of keys and values has a variant, and so do the query heads that share it. A global head
sees every earlier token. A local head sees those less than `window` away, and the sinks, which are
the first real tokens of the row. Tensors of heads are `[batch, heads, length, features]`.
"""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama
from transformers.models.llama.configuration_llama import LlamaConfig
from transformers.utils.deprecation import deprecate_kwarg

# Local heads attend from this many queries at once, so their memory is linear in the length.
QUERIES_AT_ONCE = 128

Pair = tuple[Tensor, Tensor]


class SynthesizerLlamaConfig(LlamaConfig):
    """Adds `head_variants[layer][head]`, `windows[layer]`, `sinks` and `query_key_norm`."""

    model_type = "synthesizer_llama"
    # Llama's plan for tensor parallelism would split the heads with no regard to their groups.
    base_model_tp_plan: ClassVar[dict[str, Any]] = {}


class Padding(NamedTuple):
    """Each row's count of real tokens, cached and new, and the order that puts padding last."""

    cached: Tensor
    new: Tensor
    order: Tensor


def by_head(x: Tensor, head_dim: int) -> Tensor:
    return x.unflatten(2, (-1, head_dim)).transpose(1, 2)


def take(x: Tensor, tokens_BxN: Tensor) -> Tensor:
    return x.gather(2, tokens_BxN[:, None, :, None].expand(-1, x.shape[1], -1, x.shape[3]))


class WindowCache(DynamicLayer):
    """Holds the sinks, and then the last `window - 1` real tokens of each row."""

    is_croppable = False

    def __init__(self, window: int, sinks: int) -> None:
        super().__init__()
        self.window, self.sinks, self.cumulative_length = window, sinks, 0

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **_: Any) -> Any:
        """Given the `Padding`, returns the sinks, the `window - 1` last tokens and the new ones."""
        (padding,), size, length = args, self.sinks + self.window - 1, value_states.shape[2]
        slots = torch.arange(size, device=value_states.device)
        sinks, window = slots[: self.sinks], slots[self.sinks :]
        # A sink that is not cached yet is one of the new tokens, or is still to come.
        among_new = size + (sinks - padding.cached).clamp(max=length - 1)
        sources, joined = torch.where(sinks < padding.cached, sinks, among_new), []
        for old, new in (self.keys, key_states), (self.values, value_states):
            old = new.new_zeros(*new.shape[:2], size, new.shape[3]) if old is None else old
            both = torch.cat([old, new], 2)
            joined.append(torch.cat([take(both, sources), both[:, :, self.sinks :]], 2))
        kept = torch.cat([sinks.expand_as(sources), window + padding.new], 1)
        self.keys, self.values = (take(each, kept) for each in joined)
        self.device, self.is_initialized = value_states.device, True
        self.cumulative_length += length
        return joined

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("a local head's cache cannot go back, as it has dropped older tokens")


class Group(nn.Module):
    """The heads of one layer that have the same variant. Its cache is `cache.layers[entry]`."""

    def __init__(self, config: Any, kv_heads: list[int], window: int, entry: int) -> None:
        super().__init__()
        self.config, self.kv_heads, self.entry = config, kv_heads, entry
        self.window, self.sinks, self.head_dim = window, config.sinks, config.head_dim
        self.num_key_value_groups = share = config.num_attention_heads // config.num_key_value_heads
        self.heads = [head * share + n for head in kv_heads for n in range(share)]

    @property
    def dropout(self) -> float:
        return self.config.attention_dropout if self.training else 0.0

    def new_cache(self) -> DynamicLayer:
        return DynamicLayer()

    def with_past(self, keys: Tensor, values: Tensor, cache: Any, padding: Padding) -> Any:
        """A new cache has only a plain entry for each layer, so the group first adds its own."""
        cache, entry = (DynamicCache(), 0) if cache is None else (cache, self.entry)
        if not cache.get_seq_length(entry):
            cache.layers[entry : entry + 1] = [self.new_cache()]
        return cache.update(keys, values, entry, padding)


class DotProduct(Group):
    """Global heads, which use whichever attention function the model was opened with."""

    is_causal = True

    def __init__(self, config: Any, *placement: Any) -> None:
        super().__init__(config, *placement)
        width, size, bias = config.hidden_size, self.head_dim, config.attention_bias
        self.q_proj = nn.Linear(width, len(self.heads) * size, bias)
        self.k_proj = nn.Linear(width, len(self.kv_heads) * size, bias)
        norm: Any = llama.LlamaRMSNorm if config.query_key_norm else nn.Identity
        self.q_norm, self.k_norm = norm(size, config.rms_norm_eps), norm(size, config.rms_norm_eps)

    def queries_and_keys(self, x: Tensor, rotation: Pair) -> Pair:
        queries = self.q_norm(by_head(self.q_proj(x), self.head_dim))
        keys = self.k_norm(by_head(self.k_proj(x), self.head_dim))
        return llama.apply_rotary_pos_emb(queries, keys, *rotation)

    def forward(
        self, x: Tensor, values: Tensor, rotation: Pair, cache: Any, padding: Padding, **kwargs: Any
    ) -> Tensor:
        queries, keys = self.queries_and_keys(x, rotation)
        keys, values = self.with_past(keys, values, cache, padding)
        name = self.config._attn_implementation
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, llama.eager_attention_forward)
        kwargs |= {"dropout": self.dropout, "scaling": self.head_dim**-0.5}
        return attend(self, queries, keys, values, **kwargs)[0].transpose(1, 2)


class LocalGroup(Group):
    """A local variant defines `logits` and `queries_and_keys`, which may have no features."""

    def logits(self, queries: Tensor, keys: Tensor, offsets_QxK: Tensor) -> Tensor:
        """An offset is the distance from the query, or `window + n` for sink n."""
        raise NotImplementedError

    def gated(self, outputs: Tensor, queries: Tensor) -> Tensor:
        return outputs

    def new_cache(self) -> DynamicLayer:
        return WindowCache(self.window, self.sinks)

    def forward(
        self, x: Tensor, values: Tensor, rotation: Pair, cache: Any, padding: Padding, **_: Any
    ) -> Tensor:
        # Padding moves to the end of each row, where causality hides it.
        parts = *self.queries_and_keys(x, rotation), values
        queries, keys, values = (take(part, padding.order) for part in parts)
        keys, values = self.with_past(keys, values, cache, padding)
        outputs = [
            self.attend(block, keys, values, number * QUERIES_AT_ONCE, padding.cached)
            for number, block in enumerate(queries.split(QUERIES_AT_ONCE, 2))
        ]
        return take(self.gated(torch.cat(outputs, 2), queries), padding.order.argsort(1))

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, start: int, cached_Bx1: Tensor
    ) -> Tensor:
        """`queries` are the new tokens from number `start` on."""
        window, sinks, count = self.window, self.sinks, queries.shape[2]
        slots = torch.arange(sinks + window - 1 + count, device=values.device)
        rows, is_sink = slots[:count, None], slots < sinks
        needed = torch.where(is_sink, slots, slots + start)
        keys, values = keys[:, :, needed], values[:, :, needed]

        positions = cached_Bx1[:, None, None] + start + rows
        distances = rows + sinks + window - 1 - slots
        in_window = (distances >= 0) & (distances < window) & (distances <= positions)
        visible = torch.where(is_sink, positions - slots >= window, in_window)
        offsets = torch.where(is_sink, window + slots, distances.clamp(0, window - 1))
        logits = torch.where(visible, self.logits(queries, keys, offsets).float(), -torch.inf)
        weights = functional.dropout(logits.softmax(3).to(values.dtype), self.dropout)
        return weights @ llama.repeat_kv(values, self.num_key_value_groups)


class LocalDotProduct(LocalGroup, DotProduct):
    def logits(self, queries: Tensor, keys: Tensor, offsets_QxK: Tensor) -> Tensor:
        return queries @ llama.repeat_kv(keys, self.num_key_value_groups).mT * self.head_dim**-0.5


class LocalRandom(LocalGroup):
    """Has one logit for each offset, whatever the tokens are."""

    def __init__(self, config: Any, *placement: Any) -> None:
        super().__init__(config, *placement)
        self.table = nn.Parameter(torch.zeros(len(self.heads), self.window + self.sinks))

    def queries_and_keys(self, x: Tensor, rotation: Pair) -> Pair:
        return x[:, None, :, :0], x[:, None, :, :0]

    def logits(self, queries: Tensor, keys: Tensor, offsets_QxK: Tensor) -> Tensor:
        return self.table[:, offsets_QxK]


class LocalDense(LocalRandom):
    """Adds a logit for each offset that it predicts from the query's token."""

    def __init__(self, config: Any, *placement: Any) -> None:
        super().__init__(config, *placement)
        heads, offsets = self.table.shape
        self.hidden_proj = nn.Linear(config.hidden_size, heads * self.head_dim)
        self.kernel = nn.Parameter(torch.zeros(heads, self.head_dim, offsets))

    def queries_and_keys(self, x: Tensor, rotation: Pair) -> Pair:
        return functional.relu(by_head(self.hidden_proj(x), self.head_dim)), x[:, None, :, :0]

    def logits(self, queries: Tensor, keys: Tensor, offsets_QxK: Tensor) -> Tensor:
        by_offset = queries @ self.kernel + self.table[:, None]
        return by_offset.gather(3, offsets_QxK.expand(*queries.shape[:2], -1, -1))


class LocalGated(LocalDense):
    """Adds a score for each key in the window, and a gate on the output."""

    def __init__(self, config: Any, *placement: Any) -> None:
        super().__init__(config, *placement)
        heads, size = len(self.heads), self.head_dim
        self.hidden_score = nn.Parameter(torch.zeros(heads, size, 1))
        self.input_score = nn.Parameter(torch.zeros(heads, config.hidden_size, 1))
        self.output_gate = nn.Parameter(torch.zeros(heads, size, size))

    def queries_and_keys(self, x: Tensor, rotation: Pair) -> Pair:
        hidden = functional.silu(by_head(self.hidden_proj(x), self.head_dim))
        scores = hidden @ self.hidden_score + torch.einsum("blw,hwf->bhlf", x, self.input_score)
        return hidden, scores * self.config.hidden_size**-0.5

    def logits(self, queries: Tensor, keys: Tensor, offsets_QxK: Tensor) -> Tensor:
        return super().logits(queries, keys, offsets_QxK) + keys.mT * (offsets_QxK < self.window)

    def gated(self, outputs: Tensor, queries: Tensor) -> Tensor:
        return outputs * 2 * torch.sigmoid(queries @ self.output_gate)


VARIANTS: dict[str, type[Group]] = {
    "dot_product": DotProduct,
    "local_dot_product": LocalDotProduct,
    "local_random": LocalRandom,
    "local_dense": LocalDense,
    "local_gated": LocalGated,
}


class SynthesizerAttention(nn.Module):
    """Projects every head's values, lets each group mix its own, and projects the outputs."""

    def __init__(self, config: Any, layer: int, entries: Iterator[int]) -> None:
        super().__init__()
        width, heads, self.head_dim = (
            config.hidden_size,
            config.head_variants[layer],
            config.head_dim,
        )
        self.v_proj = nn.Linear(width, len(heads) * self.head_dim, config.attention_bias)
        # Qwen2 has biases only for queries, keys and values, so this one follows the MLP's.
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, config.mlp_bias)
        self.groups, window = nn.ModuleDict(), config.windows[layer]
        for variant in dict.fromkeys(heads):
            kv_heads = [head for head, its in enumerate(heads) if its == variant]
            self.groups[variant] = VARIANTS[variant](config, kv_heads, window, next(entries))

    def forward(self, hidden_states: Tensor, position_embeddings: Pair, **kwargs: Any) -> Any:
        values = by_head(self.v_proj(hidden_states), self.head_dim)
        by_number: dict[int, Tensor] = {}
        for group in self.groups.values():
            outputs = group(hidden_states, values[:, group.kv_heads], position_embeddings, **kwargs)
            by_number |= dict(zip(group.heads, outputs.unbind(1), strict=True))
        return self.o_proj(torch.cat([by_number[head] for head in sorted(by_number)], 2)), None


class SynthesizerLlamaModel(llama.LlamaModel):
    config: SynthesizerLlamaConfig

    def __init__(self, config: SynthesizerLlamaConfig) -> None:
        super().__init__(config)
        entries = itertools.count()
        for index, layer in enumerate(self.layers):
            layer.self_attn = SynthesizerAttention(config, index, entries)
        self.post_init()

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Llama gives its layers only a mask of pairs, so this also gives them the `Padding`."""
        tokens = kwargs["inputs_embeds"] if input_ids is None else input_ids
        if not isinstance(cache, DynamicCache | None):
            raise ValueError(f"local heads need a DynamicCache, not a {type(cache).__name__}")
        if kwargs.get("output_attentions", self.config.output_attentions):
            raise ValueError("a model with local heads cannot output its attentions")
        if attention_mask is None and position_ids is not None and (position_ids.diff() != 1).any():
            raise ValueError("local heads cannot take packed rows; pad them instead")
        past = 0 if cache is None else cache.get_seq_length()
        shape = len(tokens), past + tokens.shape[1]
        real = (tokens.new_ones(shape) if attention_mask is None else attention_mask).bool()
        if real.shape != shape:
            raise ValueError(f"local heads need an attention_mask of shape {shape}")
        old, new = real[:, :past], real[:, past:]
        order = new.logical_not().byte().argsort(dim=1, stable=True)
        kwargs["padding"] = Padding(old.sum(1, keepdim=True), new.sum(1, keepdim=True), order)
        if not any("dot_product" in heads for heads in self.config.head_variants):
            attention_mask = real.new_empty(0, 0, 0, 0)  # Llama then builds no mask of pairs.
        return super().forward(input_ids, attention_mask, position_ids, cache, **kwargs)


class SynthesizerLlamaForCausalLM(llama.LlamaForCausalLM):
    config: SynthesizerLlamaConfig

    def __init__(self, config: SynthesizerLlamaConfig) -> None:
        super().__init__(config)
        self.model = SynthesizerLlamaModel(config)
        self.post_init()
