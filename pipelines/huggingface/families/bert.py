"""How BERT's settings and weights map onto Plait's."""

from plait.pipelines.huggingface.families.family import ConfigKey, Family

ENCODER = {
    "vocab": ConfigKey("vocab_size", 30522),
    "context": ConfigKey("max_position_embeddings", 512),
    "std": ConfigKey("initializer_range", 0.02),
}
EMBEDDINGS = {
    "embed": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}

BERT = Family(
    "bert",
    "Bert",
    template="bert",
    settings={
        **ENCODER,
        "width": ConfigKey("hidden_size", 768),
        "layers": ConfigKey("num_hidden_layers", 12),
        "heads": ConfigKey("num_attention_heads", 12),
        "hidden": ConfigKey("intermediate_size", 3072),
        "segments": ConfigKey("type_vocab_size", 2),
        "activation": ConfigKey("hidden_act", "gelu"),
        "dropout": ConfigKey("hidden_dropout_prob", 0.1),
        "attention_dropout": ConfigKey("attention_probs_dropout_prob", 0.1),
        "head_dropout": ConfigKey("classifier_dropout"),
        "eps": ConfigKey("layer_norm_eps", 1e-12),
    },
    body="bert",
    names={
        **EMBEDDINGS,
        "segment": "embeddings.token_type_embeddings",
        "layers.*.attn.q": "encoder.layer.*.attention.self.query",
        "layers.*.attn.k": "encoder.layer.*.attention.self.key",
        "layers.*.attn.v": "encoder.layer.*.attention.self.value",
        "layers.*.attn.out": "encoder.layer.*.attention.output.dense",
        "layers.*.attn_norm": "encoder.layer.*.attention.output.LayerNorm",
        "layers.*.mlp.up": "encoder.layer.*.intermediate.dense",
        "layers.*.mlp.down": "encoder.layer.*.output.dense",
        "layers.*.mlp_norm": "encoder.layer.*.output.LayerNorm",
        "pooler": "pooler.dense",
    },
    classifier={"head": "classifier"},
    tagger="classifier",
    language_model=None,
    only={"position_embedding_type": "absolute", "is_decoder": False, "is_causal": False},
    # The last six are left over from the original TensorFlow release, and nothing reads them.
    harmless=(
        "tie_word_embeddings", "embedding_size", "directionality", "pooler_type", "pooler_fc_size",
        "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head",
    ),
    pretraining=("ForMaskedLM", "ForPreTraining"),
)  # fmt: skip
