"""`plait generate`: continue a prompt, writing the text as it comes."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import get_args

from plait.backends.choice import BackendChoice, BackendName
from plait.backends.selection import open_backend, require
from plait.cli.model_arguments import add_model, open_source
from plait.errors import InputError
from plait.ops.schema import validate
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.inference.sampling import Sampling, with_line_breaks


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("plait generate", description=__doc__)
    add_model(parser)
    parser.add_argument("--prompt", default="")
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    parser.add_argument("--max-tokens", "--max-new-tokens", type=int, help="default: 100")
    parser.add_argument(
        "--temperature", type=float, help="default: greedy, or 1 with --top-k or -p"
    )
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--repetition-penalty", type=float)
    parser.add_argument(
        "--stop",
        action="append",
        type=with_line_breaks,
        metavar="TEXT",
        help="end before it; repeatable",
    )
    parser.add_argument(
        "--no-own-settings",
        dest="own_settings",
        action="store_false",
        help="do not take defaults from the model's generation_config.json",
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=get_args(BackendName), default="cpu")
    parser.add_argument("--device", choices=("cpu", "gpu", "tpu"), help="for xla and metal")
    args = parser.parse_args(arguments)
    settings = validate(Sampling, {name: getattr(args, name) for name in Sampling.model_fields})
    if args.seed < 0:
        raise InputError(f"should not be negative, got {args.seed}", place="--seed")
    require(choice := validate(BackendChoice, {"name": args.backend, "device": args.device}))

    source = open_source(args)
    model = source.model()
    decoding(model)  # To refuse a model that cannot write before its weights are fetched.
    settings.completed(model)
    if source.codec is None:
        raise InputError(f"{args.model} has no tokenizer")
    writer = Writer(
        model, source.weights(model), source.codec, open_backend(choice), settings, _note
    )
    pieces = writer.stream(args.prompt, args.seed)
    print("" if args.chat else args.prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
    return 0


def _note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)
