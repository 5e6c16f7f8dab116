"""How the settings and weights of RoBERTa and XLM-RoBERTa map onto Plait's."""

from dataclasses import replace

from plait.pipelines.huggingface.families.bert import BERT
from plait.pipelines.huggingface.families.family import ConfigKey

ROBERTA = replace(
    BERT,
    model_type="roberta",
    title="Roberta",
    template="roberta_base",
    settings={
        **{setting: key for setting, key in BERT.settings.items() if setting != "context"},
        "vocab": ConfigKey("vocab_size", 50265),
        "position_rows": ConfigKey("max_position_embeddings", 512),
        "padding_id": ConfigKey("pad_token_id", 1),
    },
    body="roberta",
    classifier={"pooler": "classifier.dense", "head": "classifier.out_proj"},
    constants={"context": "$position_rows - $padding_id - 1"},
    pretraining=("ForMaskedLM",),
)
XLM_ROBERTA = replace(
    ROBERTA,
    model_type="xlm-roberta",
    title="XLMRoberta",
    settings={**ROBERTA.settings, "vocab": BERT.settings["vocab"]},
)
