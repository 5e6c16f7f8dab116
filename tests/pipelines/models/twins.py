"""Tiny random models from transformers, and ways to run Plait's models beside them."""

from string import ascii_lowercase

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers

from plait.backends.choice import BackendChoice
from plait.backends.selection import open_backend
from plait.ops.passes import select
from plait.pipelines.models.templates import template
from tests.weights import overwrite, read_weights

VOCAB, CONTEXT, END = 257, 24, 256
TOKENS = np.random.default_rng(0).integers(END, size=(2, 12))
PROBE = {"atol": 2e-5, "rtol": 1e-4}

_COMMON = {"vocab_size": VOCAB, "bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
_LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
DECODERS = {
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_positions": CONTEXT}),
    "llama": ("llama", {**_DECODER, "tie_word_embeddings": True, "rope_parameters": _LINEAR}),
    "llama3": (
        "llama",
        {**_DECODER, "head_dim": 8, "rope_parameters": _LLAMA3, "attention_bias": True},
    ),
    "mistral": ("mistral", {**_DECODER, "sliding_window": 5}),
    "qwen2": ("qwen2", _DECODER),
    "qwen3": ("qwen3", {**_DECODER, "head_dim": 8}),
    "mixtral": ("mixtral", {**_DECODER, "num_local_experts": 3}),
}
ENCODERS = {
    "bert": ("bert", _SIZES),
    "roberta": ("roberta", {**_SIZES, "pad_token_id": 1, "max_position_embeddings": CONTEXT + 2}),
    "distilbert": (
        "distilbert",
        {"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 4, "max_position_embeddings": 24},
    ),
}


_KIN = {"xlm-roberta": ("xlm-roberta", ENCODERS["roberta"][1])}


def save_twin(folder, name, auto=transformers.AutoModelForCausalLM, **changes):
    """Every weight is random, so that no bias or norm can be misplaced unnoticed."""
    kind, sizes = {**DECODERS, **ENCODERS, **_KIN}[name]
    config = transformers.AutoConfig.for_model(kind, **{**_COMMON, **sizes, **changes})
    torch.manual_seed(0)
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * 0.2)
    model.save_pretrained(folder)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return model


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def with_word_pieces(folder):
    """Gives a twin BERT's kind of tokenizer, of letters, and returns transformers' own of it."""
    letters = [*ascii_lowercase, *(f"##{letter}" for letter in ascii_lowercase)]
    (folder / "tokenizer.json").unlink()
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    (folder / "vocab.txt").write_text("\n".join(tokens))
    return transformers.BertTokenizer.from_pretrained(folder)


def their_logits(model, tokens=TOKENS, **inputs):
    with torch.no_grad():
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        return model(input_ids=torch.tensor(tokens), **tensors).logits.numpy()


def backend_named(name):
    return open_backend(BackendChoice(name=name, device="cpu"))


def output(model, name="logits", tokens=TOKENS, mask=None, backend="cpu", precision="fp32"):
    """One output of a model artifact."""
    graph = select(model.type.graph(precision=precision), [name])
    inputs = {"tokens": tokens, "mask": np.ones(tokens.shape, bool) if mask is None else mask}
    return backend_named(backend).run(graph, read_weights(model) | inputs)[name]


def built(steps, name="gpt", **settings):
    """A tiny template, with every weight moved off its start."""
    sizes = {"vocab": VOCAB, "layers": 2, "heads": 2, "width": 16, "context": CONTEXT}
    return stirred(steps.run("model.build", {**template(name), **sizes, **settings}))


def stirred(model, only="", seed=1):
    """Adds noise, in place, to the weights whose names hold `only`."""
    rng, arrays = np.random.default_rng(seed), read_weights(model)
    for name in sorted(arrays):
        if only in name:
            arrays[name] = arrays[name] + rng.normal(0, 0.2, arrays[name].shape).astype("float32")
    overwrite(model, arrays)
    return model
