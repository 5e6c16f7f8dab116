"""The step that logs samples of a language model's text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from plait.backends.interface import derive_seed
from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.tracing import trace
from plait.pipelines.artifacts import Artifact, Files
from plait.pipelines.context import Context, Setting
from plait.pipelines.inference.generation import Sampling, Writer
from plait.pipelines.inference.kv_cache import LOGITS, decoding
from plait.pipelines.models.folder import at_checkpoint, weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.step import Step, step
from plait.pipelines.store.run_model import WhichCheckpoint
from plait.pipelines.tokenization.codec import Codec

SAMPLES_FILE = "samples.json"


@step("model.generate")
class Generate(Step, Sampling):
    """Continue each prompt, and show the texts with the run."""

    uses_backend = True
    version = 2
    libraries = ("tokenizers", "jinja2")

    prompts: tuple[str, ...] = Field(("",), min_length=1)
    samples: PositiveInt = 1
    """How many texts for each prompt."""
    checkpoint: WhichCheckpoint = "last"

    def check(self, setting: Setting, model: Model) -> Files:
        if model.tokenizer is None:
            raise InputError("the model has no tokenizer")
        if self.chat and not (model.tokenizer.chat or model.framing.chat_template):
            raise InputError("chat is set, but the tokenizer has no chat template")
        try:
            graph = decoding(model).graph
        except InputError as error:
            error.hint = error.hint or "to leave a step out, set it to null: steps.sample=null"
            raise
        traits_of(setting.backend).refuse_unsupported(graph)
        return Files()

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        graph = decoding(inputs["model"]).graph
        logits = {"logits": graph.outputs[LOGITS].type}
        return [graph, trace(lambda logits: {"token": self.choose(logits[0, 0])}, logits)]

    def run(self, context: Context, model: Artifact[Model]) -> None:
        model = at_checkpoint(model, self.checkpoint)
        backend, codec = open_backend(context.backend), Codec.open(model.path)
        context.record(device=backend.device)
        writer = Writer(model.type, weights_of(model), codec, backend, self, context.note)
        prompts = [prompt for prompt in self.prompts for _ in range(self.samples)]
        samples, shown = [], []
        for index, prompt in enumerate(prompts):
            text = "".join(writer.stream(prompt, derive_seed(context.seed, index)))
            samples.append({"prompt": prompt, "text": text})
            shown.append(f"{prompt}\n{text}" if self.chat else prompt + text)
            context.note(f"sample: {shown[-1]!r}")
            context.progress(index + 1, len(prompts))
        (context.output / SAMPLES_FILE).write_text(json.dumps(samples, indent=1), "utf-8")
        context.attachment("samples.txt").write_text("\n\n----\n\n".join(shown) + "\n", "utf-8")
