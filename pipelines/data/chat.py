"""A conversation as the text that a model's chat template makes of it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from plait.errors import InputError
from plait.pipelines.data.codec import SPECIAL_TOKENS
from plait.pipelines.data.text import ROW_LIMIT

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role + ':\n' + message.content + eos_token + '\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
)
"""For tokenizers that are trained here, on conversations."""

Messages = Sequence[Mapping[str, Any]]


class Segment(NamedTuple):
    text: str
    scored: bool


class _Generation(Extension):
    """Accepts the `{% generation %}` blocks with which some templates mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=8)
def compile_template(source: str) -> jinja2.Template:
    """Templates come with downloaded models, so they run in a sandbox, and see no clock."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    # Jinja's own filter escapes for HTML, which is not what models were trained on.
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    try:
        return environment.from_string(source, globals={"raise_exception": _refuse})
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno} of the chat template: {error.message}") from error


def render(config: Mapping[str, Any], messages: Messages, *, prompt: bool = False) -> str:
    """Apply a tokenizer config's template; with `prompt`, open the assistant's next turn too."""
    tokens = {name: config[name] for name in SPECIAL_TOKENS if config.get(name)}
    template = compile_template(config["chat_template"])
    parts, size = [], 0
    try:
        for part in template.generate(messages=messages, add_generation_prompt=prompt, **tokens):
            parts.append(part)
            if (size := size + len(part)) > 2 * ROW_LIMIT:
                _refuse(f"it made over {2 * ROW_LIMIT:,} characters")
    except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
        raise InputError(f"the chat template failed: {error}") from error
    return "".join(parts)


def segments(config: Mapping[str, Any], messages: Messages) -> list[Segment]:
    """The conversation up to its last reply, cut so that just the replies are scored.

    A reply includes the token that ends its turn, so that the model learns to stop.
    """
    found, done, whole = [], "", render(config, messages)
    for index, message in enumerate(messages):
        if message["role"] != "assistant":
            continue
        asked = render(config, messages[:index], prompt=True)
        answered = render(config, messages[: index + 1])
        if not whole.startswith(answered):  # Some templates close the conversation too.
            answered = answered.removesuffix(config.get("eos_token") or "")
        if not answered.rstrip().endswith(message["content"].rstrip()):
            answered = answered.rstrip()  # What follows the end-of-turn token is layout.
        if not (asked.startswith(done) and answered.startswith(asked)):
            raise InputError(
                "the chat template rewrites earlier text as a conversation grows, so its replies "
                "cannot be told from the rest",
                hint="set chat_template on the tokenizer.encode step to one that only appends",
            )
        found += [Segment(asked[len(done) :], False), Segment(answered[len(asked) :], True)]
        done = answered
    return found
