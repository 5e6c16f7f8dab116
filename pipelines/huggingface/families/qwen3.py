"""How Qwen3's settings and weights map onto Plait's."""

from dataclasses import replace

from plait.pipelines.huggingface.families.family import ConfigKey
from plait.pipelines.huggingface.families.qwen2 import QWEN2

QWEN3 = replace(
    QWEN2,
    model_type="qwen3",
    title="Qwen3",
    settings={
        **QWEN2.settings,
        "head_size": ConfigKey("head_dim", 128),
        "qkv_bias": ConfigKey("attention_bias", False),
        "out_bias": ConfigKey("attention_bias", False),
    },
    names={
        **QWEN2.names,
        "layers.*.attn.q_norm": "layers.*.self_attn.q_norm",
        "layers.*.attn.k_norm": "layers.*.self_attn.k_norm",
    },
    constants={"qk_norm": True},
)
