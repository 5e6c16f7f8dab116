"""Which backend and device a manifest asks for."""

from __future__ import annotations

from typing import Literal

from plait.ops.schema import Config

BackendName = Literal["cpu", "cuda", "xla", "metal"]


class BackendChoice(Config):
    """A backend by name, and for `xla` and `metal` the kind of device it is to use."""

    name: BackendName = "cpu"
    device: Literal["cpu", "gpu", "tpu"] | None = None

    @property
    def device_kind(self) -> str:
        """The device asked for, or the backend's usual one."""
        return self.device or ("gpu" if self.name in ("cuda", "metal") else "cpu")
