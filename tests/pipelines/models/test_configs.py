"""A config.json alone gives the model's graph, or is refused by name."""

import subprocess
import sys

import pytest

from plait.errors import InputError
from plait.pipelines.models.huggingface.configs import model_from_config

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
CLASSIFIER = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}


@pytest.mark.parametrize(
    ("config", "parameters"),
    [
        ({"model_type": "gpt2"}, 124_439_808),
        (SMOLLM2, 134_515_008),
        (LLAMA3, 8_030_261_248),
        ({"model_type": "mixtral"}, 46_702_792_704),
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
        ({**CLASSIFIER, "problem_type": "multi_label_classification"}, "problem_type"),
        ({**CLASSIFIER, "id2label": {"0": "score"}}, "num_labels"),
        ({**CLASSIFIER, "id2label": {"0": "a", "1": "a"}}, "id2label"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(InputError, match=named):
        model_from_config(config)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2", "mixtral", "bert", "distilbert"])
def test_every_family_takes_a_classifier(family):
    shallow = {"model_type": family, "n_layer": 1, "n_layers": 1, "num_hidden_layers": 1}
    graph = model_from_config(shallow, classifier=True).graph(training=True)
    assert list(graph.inputs) == ["tokens", "mask", "label"]
    assert [str(size) for size in graph.outputs["logits"].shape] == ["batch", "classes"]


def test_no_framework_is_imported():
    script = (
        "import sys; from plait.pipelines.models.huggingface.configs import model_from_config;"
        "model_from_config({'model_type': 'gpt2'}).graph();"
        "assert not {'torch', 'jax', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
