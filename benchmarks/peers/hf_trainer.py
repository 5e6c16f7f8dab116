"""transformers' Trainer, around the same module, or around its own Llama."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.peers.gpt import GPT, Batches, peak_memory
from benchmarks.peers.recipe import BETAS, DECAY, Recipe


def llama(recipe: Recipe) -> LlamaForCausalLM:
    shape = recipe.shape
    config = LlamaConfig(
        vocab_size=recipe.vocab,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        max_position_embeddings=shape.context,
        use_cache=False,
    )
    with torch.device(recipe.args.device):
        return LlamaForCausalLM(config)


def main() -> None:
    recipe = Recipe()
    on_gpu, is_llama = recipe.args.device == "cuda", bool(recipe.shape.kv_heads)

    class Clock(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if on_gpu and state.global_step in (1, recipe.steps):
                torch.cuda.synchronize()
            if state.global_step == 1:
                recipe.first_update_done()
            elif state.global_step == recipe.steps:
                recipe.last_update_done(**peak_memory())

    def for_llama(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"input_ids": batch["tokens"], "labels": batch["tokens"]}  # It shifts them itself.

    class Batched(Trainer):
        def get_train_dataloader(self) -> DataLoader:
            collate = for_llama if is_llama else None
            return DataLoader(Batches(recipe), batch_size=None, collate_fn=collate)

    args = TrainingArguments(
        max_steps=recipe.steps,
        use_cpu=not on_gpu,
        bf16=recipe.args.bf16,
        learning_rate=recipe.args.lr,
        adam_beta2=BETAS[1],
        weight_decay=DECAY,
        logging_steps=10,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = llama(recipe) if is_llama else GPT(recipe.shape, recipe.vocab)
    optimizers = (None, None) if is_llama else model.optimizer(recipe, fused=True)
    Batched(model, args, optimizers=optimizers, callbacks=[Clock()]).train()


if __name__ == "__main__":
    main()
