"""The model families of transformers that Plait reads and writes, one to a file."""

from plait.pipelines.huggingface.families.bert import BERT
from plait.pipelines.huggingface.families.distilbert import DISTILBERT
from plait.pipelines.huggingface.families.gpt2 import GPT2
from plait.pipelines.huggingface.families.llama import LLAMA
from plait.pipelines.huggingface.families.mistral import MISTRAL
from plait.pipelines.huggingface.families.mixtral import MIXTRAL
from plait.pipelines.huggingface.families.qwen2 import QWEN2
from plait.pipelines.huggingface.families.qwen3 import QWEN3
from plait.pipelines.huggingface.families.resnet import RESNET
from plait.pipelines.huggingface.families.roberta import ROBERTA, XLM_ROBERTA
from plait.pipelines.huggingface.families.vit import VIT

_DECODERS = (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL)
_ENCODERS = (BERT, DISTILBERT, ROBERTA, XLM_ROBERTA)
FAMILIES = {family.model_type: family for family in (*_DECODERS, *_ENCODERS, VIT, RESNET)}
