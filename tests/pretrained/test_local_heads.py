"""Models with local heads are written with a modelling file, and are the same model there."""

import copy
import json
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import synth_flax
from synth_flax.errors import UserError
from synth_flax.pretrained import hub
from synth_flax.storage import files
from tests.pretrained.folders import copied, log_probs, opened
from tests.pretrained.test_writing import MODERN, Decoder, model_type, own_model, written
from tests.runs import write_text

SHARED = MODERN | {"width": 16, "num_heads": 4, "num_kv_heads": 2, "max_length": 256}
SHARED |= {"embedding_scale": "none"}
# The first of these layers has a group whose heads are not neighbours.
MIXED = ("local_dot_product|dot_product|local_dot_product", "dot_product", "local_gated")
MIXED += ("dot_product|local_gated|local_dense",)
MODELS = {
    "mixed": SHARED
    | {"attention": MIXED, "num_layers": 4, "num_heads": 6, "num_kv_heads": 3, "width": 24}
    | {"window": (4, 9, 6, 1), "sinks": 2, "query_key_norm": True, "query_key_value_bias": True},
    "all_local": SHARED
    | {"attention": ("local_gated|local_dot_product", "local_dense", "local_random")}
    | {"num_layers": 3, "window": 7, "use_bias": True, "rope_factor": 2},
}
# One row is longer than a block of queries, and one is shorter than the sinks.
ROWS = [np.random.default_rng(n).integers(3, 256, n).tolist() for n in (150, 6, 1)]


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    model = own_model(Decoder, MODELS[request.param])
    return model, written(model, tmp_path_factory.mktemp("local") / "out")


def test_it_reopens_without_its_code(exported, tmp_path):
    before, folder = exported
    assert model_type(folder) == "synthesizer_llama"
    again = written(opened(folder), tmp_path / "again")
    (again / "modeling_synthesizer.py").write_text("raise SystemExit")
    after = opened(again)
    jax.tree.map(np.testing.assert_array_equal, after.variables, before.variables)
    np.testing.assert_allclose(log_probs(after, ROWS), log_probs(before, ROWS), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        {"auto_map": {"AutoModelForCausalLM": "other.Model"}},
        {"head_variants": [["dot_product", "random"]] * 2},
        {"head_variants": [["local_gated"]] * 2},
        {"head_variants": [["local_gated"] * 2]},
        {"windows": [3]},
    ],
)
def test_a_config_that_we_would_not_write_is_refused(change, tmp_path):
    model = own_model(Decoder, MODERN | {"attention": ("local_gated",)})
    path = written(model, tmp_path / "out") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=f"{next(iter(change))} .* is not supported"):
        synth_flax.load(path.parent)


@pytest.mark.parametrize(
    ("windows", "family"), [((4, 9, 4), "qwen3"), ((4, 4, 9), "synthesizer_llama")]
)
def test_the_file_is_needed_only_if_the_windows_in_use_differ(windows, family, tmp_path):
    layers = ("local_dot_product", "dot_product", "local_dot_product")
    keys = {"attention": layers, "num_layers": 3, "window": windows, "query_key_norm": True}
    folder = written(own_model(Decoder, MODERN | keys), tmp_path / "out")
    assert model_type(folder) == family
    assert opened(folder).network.config.windows("decoder")[::2] == windows[::2]


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("exported", ["mixed"], indirect=True)
def test_the_card_lists_the_heads_and_the_windows(exported, tmp_path):
    synth_flax.export(exported[1], tmp_path / "out", format="transformers")
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert "Of its 12 heads of keys and values, 7 are local." in card
    assert "sinks: 2" in card
    table = """
    layer    window    local_dot_product    dot_product    local_gated    local_dense
    0        4         0,2                  1
    1                                       0,1,2
    2        6                                             0,1,2
    3        1                              0              1              2
"""
    assert table in card


@pytest.mark.usefixtures("devices")
@pytest.mark.parametrize("name", [None, "someone/base"], ids=["folder", "hub"])
def test_the_licence_passes_from_card_to_card(name, tmp_path, monkeypatch):
    base = copied("tiny_llama", tmp_path)
    (base / "README.md").write_bytes(b"---\r\nlicense: mit\r\nbase_model: its/own\r\n---\r\n")
    monkeypatch.setattr(hub, "download", lambda *_: files.absolute(base))
    synth_flax.export(f"hf:{name}" if name else base, tmp_path / "first", format="transformers")
    synth_flax.export(tmp_path / "first", tmp_path / "second")
    card = (tmp_path / "second" / "README.md").read_text("utf-8")
    assert 'base model\'s licence: "mit"' in card and "whose licence" in card
    assert re.findall("^base_model: (.*)", card, re.M) == ([name] if name else [])
    assert str(tmp_path) not in card


@pytest.mark.parametrize("card", [b"", b"\xff", b"---\n[\n---", b"---\n- mit\n---"])
def test_a_broken_card_gives_no_origin(card, tmp_path):
    (tmp_path / "README.md").write_bytes(card)
    assert hub.read_origin(str(tmp_path), files.absolute(tmp_path)) == {}


@pytest.mark.slow
@pytest.mark.usefixtures("devices")
def test_the_card_of_a_conversion_has_its_origin_and_its_scores(tmp_path, monkeypatch):
    base, run, out = copied("tiny_llama", tmp_path), tmp_path / "run", tmp_path / "out"
    (base / "README.md").write_text('---\nlicense: "mit\\n# <b>"\n---\n')
    monkeypatch.setattr(hub, "download", lambda *_: files.absolute(base))
    keys = ["model.attention=local_dot_product", "model.window=4", "model.max_length=16"]
    keys += [f"data.train={write_text(tmp_path / 'a.txt')}", "data.eval_limit=2", "train.steps=0"]
    keys += ["convert.layers=1", "convert.tokens=16", "convert.fit_steps=1"]
    done = synth_flax.convert("hf:someone/licensed", run, keys)

    def card(model, *variables):
        model.save(out, *variables, format="transformers", overwrite=True)
        return (out / "README.md").read_text("utf-8")

    found = card(model := synth_flax.load(run))
    assert "trust_remote_code=True" in found
    facts = {name: json.loads(x) for name, x in re.findall("^    (.*?): (.*)", found, re.M)}
    assert facts["base model"] == "someone/licensed"
    assert facts["base model's licence"] == "mit\n# <b>"
    assert facts["sinks"] == 1
    assert re.search(r"^    1 +4 +0,1$", found, re.M)
    shown = re.search(r"^    perplexity +(\S+) +(\S+)$", found, re.M).groups()
    measured = done.before["perplexity"], done.after["perplexity"]
    assert [float(x.replace(",", "")) for x in shown] == pytest.approx(measured, rel=5e-4)

    tuned = [f"init_from={out}", f"workdir={tmp_path / 'tuned'}", *keys[2:6]]
    begun = synth_flax.train("fine_tune", tuned)
    np.testing.assert_allclose(begun.score(["the cat"]), model.score(["the cat"]), atol=1e-5)
    assert "perplexity" not in card(model, jax.tree.map(np.negative, model.variables))
    scores = run / "conversion_scores.json"
    scores.write_text(json.dumps(json.loads(scores.read_text()) | {"model": "an earlier step"}))
    assert "perplexity" not in card(model)


@pytest.fixture(scope="module")
def theirs(exported, tmp_path_factory):
    pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM, dynamic_module_utils

    with pytest.MonkeyPatch.context() as patch:
        modules = str(tmp_path_factory.getbasetemp() / "modules")
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", modules)
        model, found = AutoModelForCausalLM.from_pretrained(
            exported[1], trust_remote_code=True, output_loading_info=True
        )
    assert not any(found.values())
    return model.requires_grad_(False)


def left_padded(rows):
    import torch

    ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.torch
def test_transformers_gives_our_log_probabilities_wherever_the_padding_is(exported, theirs):
    import torch

    ours, rng = log_probs(exported[0], ROWS), np.random.default_rng(0)
    ids = torch.zeros(len(ROWS), 160, dtype=torch.long)
    for padded, row in zip(ids, ROWS, strict=True):
        padded[np.sort(rng.choice(160, len(row), replace=False))] = torch.tensor(row)
    real = ids > 0
    positions = (real.cumsum(1) - 1).clamp(min=0)
    whole, parts, cache = theirs(ids, real, positions, use_cache=False).logits, [], None
    for start, end in (0, 1), (1, 20), (20, 21), (21, 160):
        output = theirs(ids[:, start:end], real[:, :end], positions[:, start:end], cache)
        parts, cache = [*parts, output.logits], output.cache
    for logits in whole, torch.cat(parts, 1):
        for found, mask, expected in zip(logits.log_softmax(2), real, ours, strict=True):
            np.testing.assert_allclose(found[mask], expected[: mask.sum()], atol=1e-4)


@pytest.mark.torch
def test_transformers_generates_our_text_from_a_small_cache(exported, theirs):
    options = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": None}
    output = theirs.generate(**left_padded(ROWS), **options, return_dict_in_generate=True)
    replies = output.sequences[:, -10:].tolist()
    ours = log_probs(exported[0], [row + reply for row, reply in zip(ROWS, replies, strict=True)])
    assert [
        x[len(row) - 1 :][:10].argmax(1).tolist() for x, row in zip(ours, ROWS, strict=True)
    ] == replies

    # A head has 4 values for each token. Each of the two query heads that share it has a score.
    floats = {"dot_product": 8, "local_dot_product": 8, "local_gated": 6}
    config, expected = theirs.config, 0
    for heads, window in zip(config.head_variants, config.windows, strict=True):
        for variant in heads:
            tokens = 150 + 9 if variant == "dot_product" else window - 1 + config.sinks
            expected += 4 * len(ROWS) * tokens * floats.get(variant, 4)
    held = [x for layer in output.cache.layers for x in (layer.keys, layer.values)]
    assert sum(x.untyped_storage().nbytes() for x in held) == expected

    beams = left_padded(ROWS[1:]) | options | {"num_beams": 3, "num_return_sequences": 3}
    assert theirs.generate(**beams).tolist() == theirs.generate(**beams, use_cache=False).tolist()


@pytest.mark.torch
@pytest.mark.parametrize("rows", [ROWS[:1], ROWS], ids=["unpadded", "padded"])
def test_a_second_generate_goes_on_from_the_cache_of_the_first(theirs, rows):
    import torch

    options = {"max_new_tokens": 4, "eos_token_id": None, "return_dict_in_generate": True}
    options |= {"do_sample": True, "output_logits": True}
    torch.manual_seed(0)
    batch = left_padded(rows)
    first = theirs.generate(**batch, **options, prefill_chunk_size=100)
    turn = left_padded([row[:8] for row in rows])
    ids = torch.cat([first.sequences, turn["input_ids"]], 1)
    replied = torch.ones(len(rows), 4, dtype=torch.long)
    mask = torch.cat([batch["attention_mask"], replied, turn["attention_mask"]], 1)
    logits = []
    for cache in first.cache, None:
        torch.manual_seed(1)
        logits.append(theirs.generate(ids, attention_mask=mask, cache=cache, **options).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


@pytest.mark.torch
def test_it_can_be_fine_tuned_and_run_in_bfloat16(theirs):
    import torch

    batch = left_padded(ROWS)
    # A row's first token is no target, as it would be predicted from padding.
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"].cumsum(1) < 2, -100)
    losses, gradients = [], []
    for recomputes in False, True:
        model = copy.deepcopy(theirs).requires_grad_().train()
        if recomputes:
            model.activation_checkpointing_enable()
            model.set_attn_implementation("eager")
        losses.append(model(**batch).loss)
        gradients.append(torch.autograd.grad(losses[-1], list(model.parameters())))
    assert all(each.isfinite().all() for each in gradients[0])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert theirs(**batch).loss.item() == pytest.approx(losses[0].item(), rel=0.02)
    assert model.eval().bfloat16()(**batch).loss.item() == pytest.approx(losses[0].item(), rel=0.02)


@pytest.mark.torch
def test_what_a_local_head_cannot_do_is_refused(theirs):
    import torch

    batch = left_padded([[5, 6, 5, 6, 5, 6]])
    with pytest.raises(ValueError, match="packed rows"):
        theirs(batch["input_ids"], position_ids=torch.arange(6)[None] % 3)
    with pytest.raises(ValueError, match="need a DynamicCache"):
        theirs.generate(**batch, max_new_tokens=2, cache_implementation="static")
    with pytest.raises(ValueError, match="cannot go back"):
        theirs(**batch).cache.crop(-1)
    with pytest.raises(ValueError, match="cache that can be cropped"):
        theirs.generate(**batch, max_new_tokens=4, prompt_lookup_num_tokens=2)
    with pytest.raises(ValueError, match="cannot output its attentions"):
        theirs(**batch, output_attentions=True)


@pytest.mark.torch
@pytest.mark.parametrize("exported", ["mixed"], indirect=True)
def test_it_needs_no_jax_and_comes_back_from_transformers(exported, tmp_path):
    pytest.importorskip("torch")
    code = """if True:
        import sys; sys.modules.update(jax=None, flax=None, synth_flax=None)
        from transformers import AutoModelForCausalLM, AutoTokenizer
        for kind in AutoModelForCausalLM, AutoTokenizer:
            kind.from_pretrained(sys.argv[1], trust_remote_code=True).save_pretrained(sys.argv[2])
    """
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-c", code, exported[1], tmp_path / "saved"]
    subprocess.run(command, env=environment, check=True)
    after = opened(tmp_path / "saved")
    assert after.network == opened(exported[1]).network
    jax.tree.map(np.testing.assert_array_equal, after.variables, exported[0].variables)
