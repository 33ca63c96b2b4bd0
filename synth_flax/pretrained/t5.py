"""T5 (Raffel et al., 2020), and its gated and untied forms such as Flan-T5."""

from typing import Any, ClassVar

from etils import epath

from synth_flax.data.tokenizers.base import Tokenizer
from synth_flax.data.tokenizers.hugging_face import HuggingFaceTokenizer
from synth_flax.data.tokenizers.sentence_piece import SentencePieceTokenizer
from synth_flax.layers.positions import RELATIVE_BUCKETS, RELATIVE_MAX_DISTANCE
from synth_flax.pretrained.family import (
    DOT_PRODUCT,
    Family,
    Parameters,
    Take,
    join_heads,
    split_heads,
)
from synth_flax.tasks.span_masking import SENTINELS

# No weight depends on these. BoolQ's longest validation example has 1,141 tokens.
MAX_LENGTH, MAX_TARGET_LENGTH = 1280, 256


class T5(Family):
    architectures = ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model")
    defaults: ClassVar = {
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_heads": 8,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        "tie_word_embeddings": True,
    }
    fixed: ClassVar = {
        "relative_attention_num_buckets": RELATIVE_BUCKETS,
        "relative_attention_max_distance": RELATIVE_MAX_DISTANCE,
        "decoder_start_token_id": 0,
        "eos_token_id": 1,
    }
    embedding = "shared.weight"
    unused = ("*coder.embed_tokens.weight", "*.EncDecAttention.relative_attention_bias.weight")

    def settings(self, untied: bool) -> dict[str, Any]:
        config = self.config
        gated, _, activation = config["feed_forward_proj"].rpartition("-")
        if gated and activation == "gelu":  # Means the tanh form, for historical reasons.
            activation = "gelu_new"
        # Later versions of `transformers` save the second key as true, whatever the weights.
        scaled = config.get("scale_decoder_outputs", config["tie_word_embeddings"])
        if scaled and untied:
            raise self.unsupported("tie_word_embeddings")
        model = {
            "width": config["d_model"],
            "num_layers": self._depth("encoder"),
            "num_decoder_layers": self._depth("decoder"),
            "num_heads": config["num_heads"],
            "head_dim": config["d_kv"],
            "feed_forward_width": config["d_ff"],
            "feed_forward": "gated" if gated else "plain",
            "activation": self.activation("feed_forward_proj", activation),
            "max_length": MAX_LENGTH,
            "max_target_length": MAX_TARGET_LENGTH,
            "position_bias": "relative",
            "position_embedding": "none",
            "scale_logits": False,
            "embedding_scale": "output" if scaled else "none",
            "norm": "rms",
            "norm_epsilon": config["layer_norm_epsilon"],
        }
        return {"task": "translation", "model": model, "train": {"batch_size": 16}}

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        pieces, definition = folder / "spiece.model", folder / "tokenizer.json"
        if not definition.exists():
            return SentencePieceTokenizer(pieces.read_bytes(), SENTINELS)
        converted = HuggingFaceTokenizer(definition.read_bytes().decode(), eos_id=1, start_id=0)
        if pieces.exists():
            # The original never takes `</s>` in a text for the end, but lacks any added tokens.
            original = SentencePieceTokenizer(pieces.read_bytes(), converted.sentinels)
            return original if original.size == converted.size else converted
        return converted

    def parameters(self, take: Take) -> Parameters:
        for side in ("encoder", "decoder"):
            bias = take(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight")
            yield f"{side}/position_bias/table", bias.T
            yield f"{side}/norm/scale", take(f"{side}.final_layer_norm.weight")
            for index in range(self._depth(side)):
                yield from self._block(take, side, index)

    def _depth(self, side: str) -> int:
        return int(self.config.get(f"num_{side}_layers", self.config["num_layers"]))

    def _block(self, take: Take, side: str, index: int) -> Parameters:
        branches = ["attention", *["cross_attention"] * (side == "decoder"), "feed_forward"]
        for number, branch in enumerate(branches):
            ours, theirs = f"{side}/layer_{index}/{branch}", f"{side}.block.{index}.layer.{number}"
            yield f"{ours}_norm/scale", take(f"{theirs}.layer_norm.weight")
            if branch == "feed_forward":
                yield from self._feed_forward(take, ours, f"{theirs}.DenseReluDense")
            elif branch == "attention":
                logits = f"{ours}/{DOT_PRODUCT}"
                yield from self._attention(take, ours, logits, f"{theirs}.SelfAttention")
            else:
                yield from self._attention(take, ours, ours, f"{theirs}.EncDecAttention")

    def _attention(self, take: Take, ours: str, logits: str, theirs: str) -> Parameters:
        heads = self.config["num_heads"]
        for path, name in (f"{logits}/query", "q"), (f"{logits}/key", "k"), (f"{ours}/value", "v"):
            yield f"{path}/kernel", split_heads(take(f"{theirs}.{name}.weight").T, heads)
        yield f"{ours}/output/kernel", join_heads(take(f"{theirs}.o.weight").T, heads)

    def _feed_forward(self, take: Take, ours: str, theirs: str) -> Parameters:
        gated = self.config["feed_forward_proj"].startswith("gated-")
        names = {"up": "wi_0", "gate": "wi_1"} if gated else {"up": "wi"}
        for path, name in {**names, "down": "wo"}.items():
            yield f"{ours}/{path}/kernel", take(f"{theirs}.{name}.weight").T
