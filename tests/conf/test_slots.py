"""One override swaps a template's part."""

import pytest

from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from tests.launching import TINY, run_inline, series
from tests.templates import GRAPHS, model_of

OWN = """
from plait.ops import ONES, Value, op, parameter, tensor
from plait.ops.catalogue.attention import sdpa

@op("slots.norm")
def norm(x: Value) -> Value:
    return x / tensor.sqrt((x * x).mean(-1, keepdim=True) + 1e-5) * parameter("weight", x.shape[-1:], ONES)

@op("slots.attention")
def attention(q: Value, k: Value, v: Value) -> Value:
    return sdpa(q, k, v, causal=True)
"""


@pytest.fixture
def own(folder):
    (folder / "slot_ops.py").write_text(OWN)
    return [*TINY, "imports=[slot_ops]", "train.steps=3", "train.eval_every=0"]


def sites(overrides):
    return compile_plan(App().compose(overrides)).types["model"].graph().sites


@pytest.mark.parametrize("norm", ["math.layernorm", "math.rmsnorm"])
@pytest.mark.parametrize("name", ["gpt", "llama", "bert", "vit", "whisper"])
def test_either_norm_fits_each_transformer_and_gets_its_eps(name, norm):
    assert name in GRAPHS
    graph = model_of(name, norm={"op": norm}, eps=0.125).graph()
    assert {site.config["eps"] for site in graph.sites.values() if site.op == norm} == {0.125}


def test_an_own_norm_needs_no_key_of_the_templates(own):
    ours, theirs = (
        run_inline(*own, f"model.norm.op={op}") for op in ("slots.norm", "math.rmsnorm")
    )
    assert series(ours, "train/loss") == pytest.approx(series(theirs, "train/loss"), abs=1e-5)


def test_an_op_alone_in_a_slot_keeps_the_slots_config(own):
    found = sites([*own, "model.attention=attention.flash", "model.norm=math.rmsnorm"])
    assert found["layers.0.attn.mix"].config["causal"]
    assert (found["norm"].op, found["norm"].config["eps"]) == ("math.rmsnorm", 1e-5)


def test_what_a_part_is_to_do_is_never_dropped(own):
    swapped = [*own, "model.attention.op=slots.attention", "model.dropout=0.1"]
    with pytest.raises(InputError, match="dropout, causal: unknown key of slots") as raised:
        sites(swapped)
    ways_out = raised.value.hint.partition(" set ")[2].split()
    assert sites([*swapped, *ways_out])["layers.0.attn.mix"].op == "slots.attention"


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.norm.config.bias=true", "bias: unknown key of math.rmsnorm"),
        ("+model.norm.config.afine=false", "did you mean 'affine'"),
    ],
)
def test_a_key_that_the_user_sets_is_not_dropped_either(own, override, said):
    with pytest.raises(InputError, match=said):
        sites([*own, "model.norm.op=math.rmsnorm", override])
