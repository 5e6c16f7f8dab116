"""How DistilBERT's settings and weights map onto Plait's."""

from plait.pipelines.huggingface.families.bert import EMBEDDINGS, ENCODER
from plait.pipelines.huggingface.families.family import ConfigKey, Family

DISTILBERT = Family(
    "distilbert",
    "DistilBert",
    template="bert",
    settings={
        **ENCODER,
        "width": ConfigKey("dim", 768),
        "layers": ConfigKey("n_layers", 6),
        "heads": ConfigKey("n_heads", 12),
        "hidden": ConfigKey("hidden_dim", 3072),
        "activation": ConfigKey("activation", "gelu"),
        "dropout": ConfigKey("dropout", 0.1),
        "attention_dropout": ConfigKey("attention_dropout", 0.1),
        "head_dropout": ConfigKey("seq_classif_dropout", 0.2),
    },
    body="distilbert",
    names={
        **EMBEDDINGS,
        "layers.*.attn.q": "transformer.layer.*.attention.q_lin",
        "layers.*.attn.k": "transformer.layer.*.attention.k_lin",
        "layers.*.attn.v": "transformer.layer.*.attention.v_lin",
        "layers.*.attn.out": "transformer.layer.*.attention.out_lin",
        "layers.*.attn_norm": "transformer.layer.*.sa_layer_norm",
        "layers.*.mlp.up": "transformer.layer.*.ffn.lin1",
        "layers.*.mlp.down": "transformer.layer.*.ffn.lin2",
        "layers.*.mlp_norm": "transformer.layer.*.output_layer_norm",
    },
    classifier={"pooler": "pre_classifier", "head": "classifier"},
    tagger="classifier",
    language_model=None,
    constants={
        "segments": 0,
        "attended_dropout": 0.0,
        "pooler_activation": {"op": "activation.relu"},
    },
    only={"sinusoidal_pos_embds": False, "is_decoder": False, "is_causal": False},
    aliases={
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    },
    harmless=("tie_word_embeddings", "tie_weights_", "qa_dropout"),
    pretraining=("ForMaskedLM",),
)
