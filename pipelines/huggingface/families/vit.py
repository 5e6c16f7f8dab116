"""How ViT's settings and weights map onto Plait's."""

from plait.pipelines.huggingface.families.family import ConfigKey, Family

VIT = Family(
    "vit",
    "ViT",
    template="vit",
    settings={
        "channels": ConfigKey("num_channels", 3),
        "image_size": ConfigKey("image_size", 224),
        "patch": ConfigKey("patch_size", 16),
        "width": ConfigKey("hidden_size", 768),
        "layers": ConfigKey("num_hidden_layers", 12),
        "heads": ConfigKey("num_attention_heads", 12),
        "hidden": ConfigKey("intermediate_size", 3072),
        "qkv_bias": ConfigKey("qkv_bias", True),
        "activation": ConfigKey("hidden_act", "gelu"),
        "embedding_dropout": ConfigKey("hidden_dropout_prob", 0.0),
        "dropout": ConfigKey("hidden_dropout_prob", 0.0),
        "attention_dropout": ConfigKey("attention_probs_dropout_prob", 0.0),
        "eps": ConfigKey("layer_norm_eps", 1e-12),
    },
    body="vit",
    names={
        "patches": "embeddings.patch_embeddings.projection",
        "class_token.weight": "embeddings.cls_token",
        "positions.weight": "embeddings.position_embeddings",
        "layers.*.attn_norm": "encoder.layer.*.layernorm_before",
        "layers.*.attn.qkv": "encoder.layer.*.attention.attention.{query,key,value}",
        "layers.*.attn.out": "encoder.layer.*.attention.output.dense",
        "layers.*.mlp_norm": "encoder.layer.*.layernorm_after",
        "layers.*.mlp.up": "encoder.layer.*.intermediate.dense",
        "layers.*.mlp.down": "encoder.layer.*.output.dense",
        "norm": "layernorm",
    },
    batched=("class_token.weight", "positions.weight"),
    classifier={"head": "classifier"},
    language_model=None,
    image_processor="ViT",
    only={"is_decoder": False, "is_causal": False},
    # The last three serve a decoder and a pooler that its classifier does not use.
    harmless=(
        "tie_word_embeddings", "initializer_range", "encoder_stride", "pooler_output_size",
        "pooler_act",
    ),
)  # fmt: skip
