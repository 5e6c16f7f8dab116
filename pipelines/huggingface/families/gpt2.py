"""How GPT-2's settings and weights map onto Plait's."""

from plait.pipelines.huggingface.families.family import ConfigKey, Family

GPT2 = Family(
    "gpt2",
    "GPT2",
    template="gpt",
    settings={
        "vocab": ConfigKey("vocab_size", 50257),
        "context": ConfigKey("n_positions", 1024),
        "width": ConfigKey("n_embd", 768),
        "layers": ConfigKey("n_layer", 12),
        "heads": ConfigKey("n_head", 12),
        "hidden": ConfigKey("n_inner"),
        "activation": ConfigKey("activation_function", "gelu_new"),
        "dropout": ConfigKey("resid_pdrop", 0.1),
        "embedding_dropout": ConfigKey("embd_pdrop", 0.1),
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
        "eps": ConfigKey("layer_norm_epsilon", 1e-5),
        "std": ConfigKey("initializer_range", 0.02),
        "tied": ConfigKey("tie_word_embeddings", True),
    },
    body="transformer",
    names={
        "embed": "wte",
        "positions": "wpe",
        "layers.*.attn_norm": "h.*.ln_1",
        "layers.*.attn.qkv": "h.*.attn.c_attn",
        "layers.*.attn.out": "h.*.attn.c_proj",
        "layers.*.mlp_norm": "h.*.ln_2",
        "layers.*.mlp.up": "h.*.mlp.c_fc",
        "layers.*.mlp.down": "h.*.mlp.c_proj",
        "norm": "ln_f",
    },
    tagger="classifier",
    language_model="LMHeadModel",
    constants={"bias": True},
    only={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "is_causal": True},
    aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    harmless=(
        "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn", "is_decoder",
        "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels",
        "summary_first_dropout", "summary_last_dropout", "classifier_dropout", "hidden_dropout",
    ),
    transposed=True,
)  # fmt: skip
