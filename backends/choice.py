"""Which backend and device a manifest asks for."""

from __future__ import annotations

from typing import Literal

from pydantic import model_validator

from plait.ops.schema import Config

BackendName = Literal["cpu", "cuda", "xla", "metal"]
DEVICES: dict[BackendName, tuple[str, ...]] = {
    "cpu": ("cpu",),
    "cuda": ("gpu",),
    "xla": ("cpu", "gpu", "tpu"),
    "metal": ("gpu", "cpu"),
}
"""The kinds of device that each backend can use, with its usual one first."""


class BackendChoice(Config):
    """A backend by name, and for `xla` and `metal` the kind of device it is to use."""

    name: BackendName = "cpu"
    device: Literal["cpu", "gpu", "tpu"] | None = None
    tf32: bool = False
    """For `cuda`: whether float32 products may round their inputs to TF32."""
    flex_attention: bool = False
    """For `cuda`: whether segments and sliding windows go through FlexAttention."""

    @property
    def options(self) -> dict[str, bool]:
        """Those that are on. Each changes how results are rounded."""
        return self.model_dump(exclude={"name", "device"}, exclude_defaults=True)

    @property
    def device_kind(self) -> str:
        """The device asked for, or the backend's usual one."""
        return self.device or DEVICES[self.name][0]

    @property
    def label(self) -> str:
        return f"{self.name}:{self.device_kind}" if len(DEVICES[self.name]) > 1 else self.name

    @property
    def key(self) -> str:
        """What stands for it in the keys of steps."""
        return "+".join([f"{self.name}/{self.device_kind}", *self.options])

    @model_validator(mode="after")
    def _has_the_device(self) -> BackendChoice:
        if self.device_kind not in DEVICES[self.name]:
            able = " or ".join(name for name in DEVICES if self.device in DEVICES[name])
            raise ValueError(f"{self.name} cannot use a {self.device}; choose backend={able}")
        if self.options and self.name != "cuda":
            raise ValueError(f"{min(self.options)} is for backend=cuda, not {self.name}")
        return self
