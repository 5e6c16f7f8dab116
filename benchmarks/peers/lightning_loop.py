"""Lightning, around the same module."""

from __future__ import annotations

from typing import Any

import lightning
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.peers.gpt import GPT, Batches
from benchmarks.peers.recipe import Recipe


class Module(lightning.LightningModule):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.model = recipe, GPT(recipe.shape, recipe.vocab)

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        loss = self.model(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def on_train_batch_end(self, *_: Any) -> None:
        if self.global_step == 1:
            self.recipe.first_update_done()
        elif self.global_step == self.recipe.steps:
            self.recipe.last_update_done()

    def configure_optimizers(self) -> Any:
        optimizer, schedule = self.model.optimizer(self.recipe, fused=False)  # Clipping forbids it.
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main() -> None:
    recipe = Recipe()
    lightning.Trainer(
        accelerator="cpu",
        max_steps=recipe.steps,
        gradient_clip_val=1.0,
        logger=lightning.pytorch.loggers.CSVLogger("."),
        log_every_n_steps=10,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Module(recipe), DataLoader(Batches(recipe), batch_size=None))


if __name__ == "__main__":
    main()
