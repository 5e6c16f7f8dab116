"""A generated text as it grows: whole characters, and nothing from a stop string on."""

from __future__ import annotations

from collections.abc import Sequence

from plait.pipelines.tokenization.codec import Codec

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class TextStream:
    """Takes a token at a time. A token's text may depend on those before it."""

    def __init__(self, codec: Codec, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self._codec, self._stops = codec, stops
        self._decoded, self._waiting = list(prompt), list[int]()
        self._held = ""
        self.stopped = False

    def add(self, token: int) -> str:
        """The new text. What could be the start of a stop string waits until that is known."""
        self._waiting.append(token)
        if not (piece := self._piece()) or piece.endswith(_UNFINISHED):
            return ""
        self._decoded, self._waiting = self._waiting, []
        text = self._before_stop(self._held + piece)
        starts = (at for at in range(len(text)) if self._could_stop(text[at:]))
        safe = len(text) if self.stopped else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

    def rest(self) -> str:
        """What is still waiting when no token follows."""
        return self._before_stop(self._held + (self._piece() if self._waiting else ""))

    def _piece(self) -> str:
        decode = self._codec.decode
        return decode(self._decoded + self._waiting)[len(decode(self._decoded)) :]

    def _before_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped |= bool(found)
        return text[: min(found, default=None)]

    def _could_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
