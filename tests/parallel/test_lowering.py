"""Every command's programs are lowered for eight TPU chips, which runs Mosaic's own checks.

The commands' code runs as it is, on a mesh of CPU devices that describes itself as TPUs. Each
function that it jits is lowered for them in place of being run, and returns zeros.
"""

import dataclasses
import re
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, NamedSharding, PartitionSpec

from synth_flax import SynthesizerAttention
from synth_flax.benchmark.planning import lower_train_step
from synth_flax.conversion.costs import compare_costs
from synth_flax.conversion.layerwise import Layerwise
from synth_flax.conversion.request import ConvertConfig, Request
from synth_flax.conversion.surgery import Surgery
from synth_flax.data.encoding import Pair
from synth_flax.data.examples import PairList
from synth_flax.data.tokenizers.base import ByteTokenizer
from synth_flax.decoding.sampling import DecodeConfig
from synth_flax.inference.attention_maps import attention_maps
from synth_flax.inference.predictor import Predictor
from synth_flax.parallel.mesh import ParallelConfig, build_mesh
from synth_flax.runtime.configuring import read_config
from synth_flax.runtime.data import Data
from synth_flax.runtime.restoring import abstract_variables
from synth_flax.synthesizers.registry import VARIANTS
from synth_flax.tasks.datasets import Vocabulary
from tests.attention import harness
from tests.runs import sentences

pytestmark = pytest.mark.pod
KERNEL = "tpu_custom_call"
WITH_A_KERNEL = {"dot_product", "dense", "local_dot_product"}
LOCAL = [name for name in VARIANTS if name.startswith("local_")]
LENGTH = 256
SMALL = [
    *("model.width=16", "model.num_layers=1", "model.num_heads=2", f"model.max_length={LENGTH}"),
    *("model.dtype=bfloat16", "train.batch_size=4", "parallel.fsdp=2", "parallel.tensor=2"),
    "model.position_bias=none",
]
real_jit = jax.jit


class Tpus:
    """A mesh of TPUs that are not there, and the text of every program that was lowered for it."""

    def __init__(self):
        self.arrange(ParallelConfig(fsdp=2, tensor=2))

    def arrange(self, parallel):
        # JAX keeps one object for each mesh, so this one has an order that no other test uses.
        self.mesh = build_mesh(parallel, jax.devices()[::-1])
        chip = AbstractDevice(device_kind="TPU v5 lite", num_cores=1, platform="tpu")
        self.mesh.__dict__["abstract_mesh"] = AbstractMesh(
            self.mesh.axis_sizes, self.mesh.axis_names, self.mesh.axis_types, abstract_device=chip
        )
        self.programs = []

    def take_programs(self):
        programs, self.programs = self.programs, []
        assert programs
        return "\n".join(programs)


@dataclasses.dataclass(frozen=True)
class OnlyLowered:
    """Stands in for a jitted function."""

    jitted: object
    tpus: Tpus

    def eval_shape(self, *arguments):
        return self.jitted.eval_shape(*arguments)

    def lower(self, *arguments):
        lowered = self.jitted.trace(*arguments).lower(lowering_platforms=("tpu",))
        self.tpus.programs.append(lowered.as_text())
        lowered.compile = lambda: pytest.fail("nothing can be compiled for a TPU here")
        return lowered

    def __call__(self, *arguments):
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
            return self.jitted(*arguments)
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self.lower(*arguments).out_info)


@pytest.fixture
def tpus(monkeypatch):
    tpus = Tpus()

    def jit(*arguments, **options):
        jitted = real_jit(*arguments, **options)
        is_ours = sys._getframe(1).f_globals["__name__"].startswith("synth_flax.")
        return OnlyLowered(jitted, tpus) if is_ours else jitted

    monkeypatch.setattr(jax, "jit", jit)
    for part in ("fitting", "layerwise", "gates"):
        module = sys.modules[f"synth_flax.conversion.{part}"]
        for name, value in list(vars(module).items()):
            if isinstance(value, jax.stages.Wrapped):
                monkeypatch.setattr(module, name, OnlyLowered(value, tpus))
    # Programs that are only lowered give arrays on the host, which have no sharding to copy.
    monkeypatch.setattr(Layerwise, "set_attention_weights", lambda *_: None)
    return tpus


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Lines that are long enough for the flash kernel."""
    path = tmp_path_factory.mktemp("data") / "a.txt"
    path.write_text("".join(f"{line} {'and so on ' * 20}\n" for line in sentences(40)), "utf-8")
    return path


def configure(variant, *keys):
    return read_config("demo", [*SMALL, f"model.attention={variant}", *keys])


def model_of(config, mesh):
    """The network, variables that are spread over the mesh, and the vocabulary."""
    vocabulary = Vocabulary(ByteTokenizer(), ("no", "yes") * (config.task == "classification"))
    network = config.network(vocabulary.tokenizer.size, len(vocabulary.labels))
    variables = jax.tree.map(
        lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding),
        abstract_variables(network, mesh),
    )
    return network, variables, vocabulary


def lower_commands(config, tpus):
    """The programs of `train`, `evaluate`, `generate` and `inspect`, by name."""
    lower_train_step(config, tpus.mesh)
    programs = {"train": tpus.take_programs()}
    network, variables, (tokenizer, _) = model_of(config, tpus.mesh)
    source, target = (min(limit, 200) for limit in config.limits)
    pair = Pair(np.ones(source, int), np.ones(target + 1, int))
    predictor = Predictor(network, tokenizer, tpus.mesh, 4)
    predictor.score(variables, PairList([pair] * 3))
    predictor.states(variables, PairList([pair]), "mean")
    programs["evaluate"] = tpus.take_programs()
    if "decoder" in network.sides:
        for name, options in {"sample": {"temperature": 1.0}, "beams": {"beam_size": 3}}.items():
            predictor.generate(variables, PairList([pair]), DecodeConfig(**options))
            programs[name] = tpus.take_programs()
    list(attention_maps(network, variables, tpus.mesh, [pair], str))
    return programs | {"inspect": tpus.take_programs()}


def lower_conversion(config, tpus, **keys):
    """From a dot product."""
    before = dataclasses.replace(config.model, attention=("dot_product",))
    teacher, variables, vocabulary = model_of(dataclasses.replace(config, model=before), tpus.mesh)
    steps = {"fit_steps": 1, "match_steps": 1, "gate_steps": 1}
    options = ConvertConfig(**keys or {"layers": ("0",)}, tokens=1, **steps)
    request = Request(config, options, before)
    data = Data(config, vocabulary)
    surgery = Surgery(request, data, teacher, variables, tpus.mesh, lambda *given: given[2]())
    surgery.student(surgery.choose()[0])
    return tpus.take_programs()


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_scoring_decoding_and_inspecting(tpus, variant):
    programs = lower_commands(configure(variant), tpus)
    for name in ("train", "evaluate", "sample", "beams"):
        assert KERNEL in programs[name] or variant not in WITH_A_KERNEL, name


@pytest.mark.parametrize("variant", sorted(set(VARIANTS) - {"dot_product"}))
def test_converting(tpus, text, variant):
    assert KERNEL in lower_conversion(configure(variant, f"data.train={text}"), tpus)


def test_learning_gates(tpus, text, monkeypatch):
    grad = jax.grad
    monkeypatch.setattr(jax, "grad", lambda loss: OnlyLowered(real_jit(grad(loss)), tpus))
    config = configure("local_dot_product", f"data.train={text}")
    assert "_run_gated_block" in lower_conversion(config, tpus, cache_share=0.6)


def test_the_speed_that_convert_reports(tpus):
    config = configure("dot_product")
    network, variables, _ = model_of(config, tpus.mesh)
    with pytest.raises(pytest.fail.Exception, match="nothing can be compiled"):
        request = Request(config, ConvertConfig(), config.model)
        compare_costs([(network, variables)], request, tpus.mesh)
    assert KERNEL in tpus.take_programs()


@pytest.mark.parametrize(
    "keys",
    [
        "task=translation model.num_heads=4 model.num_kv_heads=2 data.packing=true "
        "model.position_embedding=rotary model.scan=true model.remat=true",
        "task=classification model.num_kv_heads=1 model.attention=dense,local_dot_product "
        "model.sinks=2 train.batch_size=8 train.accumulation=2",
    ],
    ids=["encoder-decoder", "classifier"],
)
def test_the_other_networks(tpus, keys):
    programs = lower_commands(configure("dot_product", "model.num_layers=2", *keys.split()), tpus)
    assert [name for name, program in programs.items() if KERNEL not in program] == []


def test_every_product_has_the_precision_that_is_asked_for(tpus, text):
    keys = ["model.precision=high", "model.dtype=float32", "model.num_layers=2"]
    config = configure("dense", *keys, f"data.train={text}", "model.max_length=640")
    programs = lower_commands(config, tpus) | {"convert": lower_conversion(config, tpus)}
    for name, program in programs.items():
        products = re.findall(r"stablehlo\.dot_general.*", program)
        assert products and [line for line in products if "[HIGH, HIGH]" not in line] == [], name
    assert jax.config.jax_default_matmul_precision is None


def lower_layer(tpus, layer, rows, masks, length=LENGTH):
    x = np.zeros((rows, length, 12), np.float32)
    variables = jax.eval_shape(layer.init, jax.random.key(0), x)

    def loss(params, x, masks):
        return layer.apply(variables | {"params": params}, x, **masks).sum()

    everywhere = NamedSharding(tpus.mesh, PartitionSpec())
    step = real_jit(jax.value_and_grad(loss, (0, 1)), out_shardings=everywhere)
    with jax.set_mesh(tpus.mesh):
        return OnlyLowered(step, tpus).lower(variables["params"], x, masks).as_text()


@pytest.mark.parametrize(("rows", "heads"), [(3, 3), (2, 3), (3, 2)])
@pytest.mark.parametrize("variant", ["dot_product", "local_dot_product"])
def test_rows_or_heads_that_the_mesh_does_not_divide(tpus, variant, rows, heads):
    assert KERNEL in lower_layer(tpus, SynthesizerAttention(variant, heads, LENGTH), rows, {})


@pytest.mark.parametrize(
    ("causal", "sinks", "masks"),
    [(True, 0, harness.packed(LENGTH)), (False, 2, harness.padded(LENGTH)), (True, 1, {})],
    ids=["packed", "padded", "whole"],
)
@pytest.mark.parametrize("variant", LOCAL)
def test_local_attention_gathers_nothing_but_whole_tokens(tpus, variant, causal, sinks, masks):
    layer = SynthesizerAttention(variant, 2, causal=causal, sinks=sinks)
    program = lower_layer(tpus, layer, harness.BATCH, masks)
    # Only padding on the left, which moves the sinks, needs that.
    moved = re.findall(r"gather.*slice_sizes = array<i64: (.*?)>.*xf32>", program)
    assert set(moved) <= {"1, 1, 12", "1, 1, 2, 6"}
    assert (sinks and masks) or not re.search(
        r"stablehlo\.(dynamic_gather|gather|scatter)", program
    )
    assert (KERNEL in program) == (variant == "local_dot_product")


@pytest.mark.parametrize("variant", ["random", "random+dot_product"])
@pytest.mark.parametrize("length", [LENGTH, 1024], ids=["one tile", "several"])
def test_packed_rows_look_up_whole_rows_of_a_table(tpus, variant, length):
    layer = SynthesizerAttention(variant, 2, length, causal=True)
    program = lower_layer(tpus, layer, harness.BATCH, harness.packed(length), length)
    sizes = re.findall(
        r"stablehlo.gather.*slice_sizes = array<i64: (.*?)>.*-> tensor<.*f32>", program
    )
    assert sizes and set(sizes) == {f"1, 1, {length}"}
    scatters = re.findall(r"stablehlo.scatter.*", program)
    assert scatters and all("update_window_dims" in line for line in scatters)


@pytest.mark.parametrize("masks", [{}, harness.packed(LENGTH)], ids=["whole", "packed"])
@pytest.mark.parametrize("variant", ["local_random", "local_dense"])
def test_local_blocks_fill_the_matrix_unit(tpus, variant, masks):
    layer = SynthesizerAttention(variant, 2, causal=True)
    products = re.findall(r"dot_general.* : (.*)", lower_layer(tpus, layer, harness.BATCH, masks))
    assert any(re.search("x(128x160|256x320)xf32", line) for line in products)
    assert not any("x32x64x" in line for line in products)


@pytest.mark.parametrize(
    "masks", [{}, {"valid": np.ones((256, 1024), bool)}], ids=["whole", "padded"]
)
def test_randoms_heads_run_together_whatever_the_batch(tpus, masks):
    program = lower_layer(tpus, SynthesizerAttention("random", 12, 1024), 256, masks, 1024)
    assert re.search(r"stablehlo.exponential.*tensor<1x6x(512|1024)x1024xf32>", program)


def test_denses_bias_does_not_widen_the_values(tpus):
    layer = SynthesizerAttention("dense", 2, LENGTH, head_dim=128)
    calls = re.findall(f"{KERNEL}.* : (.*)", lower_layer(tpus, layer, harness.BATCH, {}))
    assert calls and not any(f"x{LENGTH}x256xf32" in call for call in calls)


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("pod_1b", [], set()),
        ("pod_1b_long", [], {KERNEL}),
        (
            "pod_1b_long",
            ["model.max_length=131072", "parallel.sequence=8", "train.batch_size=16"],
            {KERNEL, "collective_permute", "all_to_all"},
        ),
    ],
)
def test_the_pod_configs_at_their_full_size(tpus, name, keys, expected):
    config = read_config(name, keys)
    tpus.arrange(config.parallel)
    lower_train_step(config, tpus.mesh)
    assert (
        set(re.findall(f"{KERNEL}|collective_permute|all_to_all", tpus.take_programs())) == expected
    )


def test_synthetic_cross_attention_lowers_for_a_mesh_of_tpus(tpus):
    keys = ["task=translation", "data.packing=true", "model.num_decoder_layers=2"]
    config = configure("dot_product", *keys, "model.cross_attention=random+dense,none")
    entries = f"x{LENGTH}x{LENGTH + 2}x49xf32"  # The one-hot product, in place of a gather.
    assert entries in lower_commands(config, tpus)["train"]
