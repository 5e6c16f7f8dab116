"""A plain PyTorch loop; with --compile, under torch.compile and with fused AdamW."""

from __future__ import annotations

import torch
from safetensors.torch import save_file

from benchmarks.peers.gpt import GPT, Batches, peak_memory
from benchmarks.peers.recipe import Recipe


@torch.no_grad()
def held_out_loss(model: GPT, recipe: Recipe) -> float:
    ids, context = torch.from_numpy(recipe.held_out), recipe.shape.context
    whole = (len(ids) - 1) // context * context
    tokens, labels = (ids[i : whole + i].view(-1, context).split(32) for i in (0, 1))
    total = sum(model(x, y)["loss"] * x.numel() for x, y in zip(tokens, labels, strict=True))
    return float(total / whole)


def main() -> None:
    recipe = Recipe()
    args, on_gpu = recipe.args, recipe.args.device == "cuda"
    # A GPU's matmuls are quickest on a multiple of 64.
    vocab = recipe.vocab + (-recipe.vocab % 64 if on_gpu and args.compile else 0)
    model = GPT(recipe.shape, vocab).to(args.device)
    optimizer, schedule = model.optimizer(recipe, fused=args.compile)
    forward = torch.compile(model) if args.compile else model
    for update, batch in zip(range(1, recipe.steps + 1), Batches(recipe), strict=False):
        if on_gpu:
            batch = {k: x.pin_memory().to("cuda", non_blocking=True) for k, x in batch.items()}
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
            loss = forward(**batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if update in (1, recipe.steps) or update % 10 == 0:
            print(f"{update} {loss.item():.4f}")
        if update == 1:
            recipe.first_update_done()
    recipe.last_update_done(**peak_memory())
    if args.evaluate:
        print(f"validation {held_out_loss(model, recipe):.4f}")
        save_file(model.state_dict(), "model.safetensors")


if __name__ == "__main__":
    main()
