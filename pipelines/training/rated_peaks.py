"""What accelerators are rated at, and the work that MFU holds against that."""

from __future__ import annotations

import re
from typing import NamedTuple

from plait.backends.choice import BackendChoice
from plait.ops.costs.work import itemised_work
from plait.ops.costs.worker import Worker
from plait.ops.sizes import Size, smaller
from plait.ops.types import Precision

TERA = 1e12


class Rating(NamedTuple):
    """A kind of device, in dense TFLOP/s by the precision of the products."""

    reported: str
    """A pattern for the whole name that the frameworks give. A MIG slice has another."""
    tflops: dict[str, float]


_HOPPER = {"bf16": 989.4, "tf32": 494.7, "fp32": 66.9}
RATINGS = {
    "a10": Rating("NVIDIA A10", {"bf16": 125, "tf32": 62.5, "fp32": 31.2}),
    "a100": Rating(r"(NVIDIA )?A100(-\S+| 80GB PCIe)", {"bf16": 312, "tf32": 156, "fp32": 19.5}),
    "b200": Rating("NVIDIA B200", {"bf16": 2250}),
    "h100": Rating("NVIDIA H100 80GB HBM3", _HOPPER),
    "h100-pcie": Rating("NVIDIA H100 PCIe", {"bf16": 756, "tf32": 378, "fp32": 51.2}),
    "h200": Rating("NVIDIA H200", _HOPPER),
    "l4": Rating("NVIDIA L4", {"bf16": 121, "tf32": 60, "fp32": 30.3}),
    "l40s": Rating("NVIDIA L40S", {"bf16": 362, "tf32": 183, "fp32": 91.6}),
    "t4": Rating("Tesla T4", {"fp32": 8.1}),
    "tpu-v4": Rating("TPU v4", {"bf16": 275}),
    "tpu-v5e": Rating("TPU (v5e|v5 lite)", {"bf16": 197}),
    "tpu-v5p": Rating("TPU v5p?", {"bf16": 459}),
    "tpu-v6e": Rating("TPU (v6e|v6 lite)", {"bf16": 918}),
}


def products_in(precision: Precision, backend: BackendChoice) -> str:
    """The precision that the matmuls run in."""
    return "tf32" if precision == "fp32" and backend.tf32 else precision


def rated_flops(device: str, products: str, workers: int, given: float | None) -> float | None:
    """Of all a training's devices, if it is known. `given` is the user's TFLOP/s for each.

    `device` is as a backend tells it, such as `4 x TPU v4` for one process that has several.
    """
    count, _, name = device.rpartition(" x ")
    known = (rating.tflops for rating in RATINGS.values() if re.fullmatch(rating.reported, name))
    each = given or next(known, {}).get(products)
    return each and each * TERA * workers * int(count or 1)


def model_flops(worker: Worker) -> Size:
    """The matmuls of both passes, less all that checkpointing or a fused kernel computes again."""
    works = (work for _, work in itemised_work(worker.tape))
    return sum(work.forward + smaller(work.backward, 2 * work.forward) for work in works)
