"""A config.json alone gives the model's graph, or is refused by name."""

import json
import re
import subprocess
import sys

import pytest
import transformers

from plait.errors import InputError
from plait.pipelines.data import hub
from plait.pipelines.data.task import find_task
from plait.pipelines.huggingface.configs import model_from_config, read_model
from plait.pipelines.huggingface.families import FAMILIES

SMOLLM2 = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
LLAMA3 = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
}
QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
# The fields of every config there, with `use_diff=False`, that are not null.
WRITTEN_BY_TRANSFORMERS_4 = {
    **dict.fromkeys(
        (
            "torchscript",
            "use_bfloat16",
            "tf_legacy_loss",
            "is_decoder",
            "add_cross_attention",
            "tie_encoder_decoder",
            "do_sample",
            "early_stopping",
            "output_scores",
            "return_dict_in_generate",
            "remove_invalid_values",
            "_attn_implementation_autoset",
        ),
        False,
    ),
    **dict.fromkeys(
        ("min_length", "diversity_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
        0,
    ),
    **dict.fromkeys(
        (
            "num_beams",
            "num_beam_groups",
            "temperature",
            "top_p",
            "typical_p",
            "repetition_penalty",
            "length_penalty",
            "num_return_sequences",
        ),
        1,
    ),
    "pruned_heads": {},
    "max_length": 20,
    "top_k": 50,
    "torch_dtype": "float32",
}


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({"model_type": "gpt2"}, 124_439_808),
        (SMOLLM2, 134_515_008),
        (LLAMA3, 8_030_261_248),
        ({"model_type": "mixtral"}, 46_702_792_704),
        (QWEN3, 596_049_920),
        ({"model_type": "bert"}, 109_482_240),
        ({"model_type": "distilbert"}, 66_362_880),
    ],
)
def test_published_parameter_counts(config, parameters):
    graph = model_from_config(config).graph()
    assert sum(v.value.type.size for v in graph.parameters.values()) == parameters


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "t5"}, "family 't5'"),
        ({}, "model_type"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention"),
        ({"model_type": "gpt2", "activation_function": "laplace"}, "activation_function"),
        ({"model_type": "gpt2", "n_layer": "$width"}, "n_layer"),
        ({**LLAMA3, "rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ({**LLAMA3, "rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({**LLAMA3, "rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({**LLAMA3, "quantization_config": {"bits": 4}}, "quantization_config"),
        ({**LLAMA3, "auto_map": {"AutoModel": "theirs.Model"}}, "auto_map"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "mixtral", "router_jitter_noise": 0.1}, "router_jitter_noise"),
        ({"model_type": "bert", "position_embedding_type": "relative_key"}, "relative_key"),
        ({"model_type": "gpt2", "is_causal": False}, "is_causal"),
        ({"model_type": "llama", "is_causal": None}, "is_causal"),
        ({"model_type": "bert", "is_causal": True}, "is_causal"),
        ({"model_type": "distilbert", "is_causal": True}, "is_causal"),
        ({"model_type": "gpt2", "tie_word_embeddings": None}, "tie_word_embeddings is null"),
        ({**LLAMA3, "sliding_window": 8}, "sliding_window"),
        ({**LLAMA3, "per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
        ({**LLAMA3, "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({**LLAMA3, "rope_scaling": {"type": "linear", "factor": 2, "mscale": 2}}, "mscale"),
        ({**LLAMA3, "rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ({"model_type": "distilbert", "layer_norm_eps": 1e-5}, "layer_norm_eps"),
        ({**CLASSIFIER, "problem_type": "ranking"}, "problem_type"),
        ({**CLASSIFIER, "problem_type": "regression", "num_labels": 2}, "num_labels"),
        ({**CLASSIFIER, "id2label": {"0": "a", "2": "b"}}, "id2label"),
        ({"model_type": "vit", "image_size": [224, 112]}, "image_size"),
        ({"model_type": "resnet", "hidden_sizes": [10, 20, 30, 40]}, "hidden_sizes"),
        ({"model_type": "resnet", "depths": [1, 0, 1]}, "depths"),
        ({"model_type": "resnet", "layer_type": "math.exp"}, "layer_type"),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        model_from_config(config)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_all_that_transformers_writes_is_accounted_for(family):
    theirs = transformers.AutoConfig.for_model(family.model_type)
    assert theirs.attribute_map == family.aliases
    written = json.loads(theirs.to_json_string(use_diff=False))
    for config in (written, WRITTEN_BY_TRANSFORMERS_4 | written):
        assert model_from_config(config).lineage.family == family.model_type
    for key in family.settings.values():
        if key.default is not None and key.name != "rope_theta":
            assert getattr(theirs, key.name) == key.default


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_every_class_of_transformers_is_implemented_or_refused(family):
    names = [
        name
        for name in dir(transformers)
        if re.fullmatch(rf"{family.title}(For\w+|\w*Heads?Model|Model)", name)
    ]
    opened, images = set(), bool(family.image_processor)
    for name in names:
        config = {"model_type": family.model_type, "architectures": [name]}
        assert model_from_config(config, new_head=True).with_head(
            find_task("classify_images" if images else "classify")
        ).sizes.keys() == {"classes"}
        try:
            model_from_config(config)
            opened.add(name.removeprefix(family.title))
        except InputError as error:
            assert name in str(error)
    if images:
        assert opened == {"Model", "ForImageClassification"}
        return
    assert len(opened) < len(names)
    pretrained = {
        "gpt2": {"LMHeadModel"},
        "bert": {"ForMaskedLM", "ForPreTraining"},
        **{name: {"ForMaskedLM"} for name in ("distilbert", "roberta", "xlm-roberta")},
    }
    assert opened == {
        "Model",
        "ForSequenceClassification",
        "ForTokenClassification",
        *pretrained.get(family.model_type, {"ForCausalLM"}),
    }


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-multilingual-cased",
        "distilbert/distilbert-base-uncased",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_configs_open(name, on_hub):
    assert read_model(hub.resolve(on_hub(name))).graph().parameters


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2", "mixtral", "bert", "distilbert"])
def test_every_family_takes_a_classifier(family):
    shallow = {"model_type": family, "num_hidden_layers": 1}
    graph = (
        model_from_config(shallow, new_head=True)
        .with_head(find_task("classify"))
        .graph(training=True)
    )
    assert list(graph.inputs) == ["tokens", "mask", "label"]
    assert [str(size) for size in graph.outputs["logits"].shape] == ["batch", "classes"]


def test_no_framework_is_imported():
    script = (
        "import sys; from plait.pipelines.huggingface.configs import model_from_config;"
        "model_from_config({'model_type': 'gpt2'}).graph();"
        "assert not {'torch', 'jax', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
