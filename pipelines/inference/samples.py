"""The step that logs samples of a language model's text."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pydantic import Field, PositiveInt

from plait.backends.selection import open_backend, traits_of
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.pipelines.artifacts import Artifact, Files
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import require_split
from plait.pipelines.data.conversations import CONVERSATION, Conversation
from plait.pipelines.data.storage import read_rows, rows_file
from plait.pipelines.data.types import VALIDATION, Dataset
from plait.pipelines.inference.generation import Writer
from plait.pipelines.inference.kv_cache import decoding
from plait.pipelines.inference.next_token import LOGITS
from plait.pipelines.inference.prompts import check_prompting
from plait.pipelines.inference.sampling import Sampling, TypedStops
from plait.pipelines.models.folder import at_checkpoint, weights_of
from plait.pipelines.models.model import Model
from plait.pipelines.step import Step, step
from plait.pipelines.store.run_model import WhichCheckpoint
from plait.pipelines.tokenization.codec import Codec

SAMPLES_FILE = "samples.json"
_PRINTED = 10


@step("model.generate")
class Generate(Step, Sampling):
    """Continue each prompt, or each row of a data set, and show the texts with the run."""

    uses_backend = True
    version = 3
    libraries = ("tokenizers", "jinja2")

    prompts: tuple[str, ...] | None = Field(None, min_length=1)
    """With neither these nor the input `data`, one that is empty."""
    split: str = VALIDATION
    samples: PositiveInt = 1
    """How many texts for each prompt."""
    stop: TypedStops | None = None
    """A text ends before the first of these."""
    batch_size: PositiveInt | None = None
    checkpoint: WhichCheckpoint = "last"

    def check(self, setting: Setting, model: Model, data: Dataset | None = None) -> Files:
        check_prompting(model, self.chat)
        try:
            graph = decoding(model).graph
        except InputError as error:
            error.hint = error.hint or "to leave a step out, set it to null: steps.sample=null"
            raise
        traits_of(setting.backend).refuse_unsupported(graph)
        self.completed(model)
        if data:
            self._column(data)
        return Files()

    def graphs_run(self, setting: Setting, inputs: Mapping[str, Any]) -> list[Graph]:
        graph = decoding(inputs["model"]).graph
        logits = graph.outputs[LOGITS].type
        return [graph, self.completed(inputs["model"]).choice(logits, logits.shape[2])]

    def run(
        self, context: Context, model: Artifact[Model], data: Artifact[Dataset] | None = None
    ) -> None:
        model = at_checkpoint(model, self.checkpoint)
        backend, codec = open_backend(context.backend), Codec.open(model.path)
        context.record(device=backend.device)
        weights, rows = weights_of(model), self.batch_size
        writer = Writer(model.type, weights, codec, backend, self, context.note, batch_size=rows)
        distinct = self._of_rows(data) if data else self.prompts or ("",)
        prompts = [prompt for prompt in distinct for _ in range(self.samples)]
        samples, shown = [], []
        for prompt, text in zip(
            prompts, writer.write(prompts, context.seed, context.progress), strict=True
        ):
            asked = prompt if isinstance(prompt, str) else prompt.turns[-1]["content"]
            samples.append({"prompt": asked, "text": text})
            shown.append(f"{asked}\n{text}" if self.chat else asked + text)
        for text in shown[: _PRINTED if data else None]:
            context.note(f"sample: {text!r}")
        (context.output / SAMPLES_FILE).write_text(json.dumps(samples, indent=1), "utf-8")
        context.attachment("samples.txt").write_text("\n\n----\n\n".join(shown) + "\n", "utf-8")

    def _column(self, data: Dataset) -> str:
        """The one that holds the prompts."""
        if self.prompts:
            raise InputError("has both `prompts` and the input `data`", hint="set prompts to null")
        require_split(data, self.split)
        column = next((c for c in ("messages", "prompt", "text") if c in data.columns), None)
        if not column or data.document or data.sources:
            raise InputError(
                "the input `data` has no rows of prompts",
                hint="connect the step that reads one table, with data.text, data.prompt or "
                "data.messages set",
            )
        if column == "messages" and not self.chat:
            raise InputError("the data holds conversations, but chat is off", hint="set chat=true")
        return column

    def _of_rows(self, data: Artifact[Dataset]) -> list[str | Conversation]:
        """Of a conversation, all that comes before its last reply."""
        column, prompts = self._column(data.type), list[str | Conversation]()
        for number, row in enumerate(read_rows(rows_file(data.path, self.split))):
            if not (stored := row.get("messages") or row.get(CONVERSATION)):
                prompts.append(row[column])
                continue
            turns, variables = Conversation.loads(stored)
            while turns and turns[-1]["role"] == "assistant":
                turns.pop()
            if not (turns and self.chat):
                cause = "has earlier turns, but chat is off" if turns else "has only replies"
                raise InputError(f"row {number} of the {self.split} split {cause}")
            prompts.append(Conversation(turns, variables))
        return prompts
