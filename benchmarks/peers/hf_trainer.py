"""transformers' Trainer, around the same module."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.peers.gpt import GPT, Batches
from benchmarks.peers.recipe import Recipe


def main() -> None:
    recipe = Recipe()

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step == 1:
                recipe.first_update_done()
            elif state.global_step == recipe.steps:
                recipe.last_update_done()

    class Batched(Trainer):
        def get_train_dataloader(self) -> DataLoader:
            return DataLoader(Batches(recipe), batch_size=None)

    model = GPT(recipe.shape, recipe.vocab)
    options = {"logging_steps": 10, "save_strategy": "no", "report_to": "none"}
    args = TrainingArguments(max_steps=recipe.steps, use_cpu=True, disable_tqdm=True, **options)
    optimizers = model.optimizer(recipe, fused=True)
    Batched(model, args, optimizers=optimizers, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main()
