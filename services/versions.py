"""Whether two machines run the same software, and what to install so that they do."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path

from plait.credentials import redact
from plait.pipelines.planning.versions import plait_digest, version_of


def own_versions() -> dict[str, str]:
    """What a driver and its workers must have in common, since they exchange objects."""
    return {
        "Plait": f"{version_of('plait')} (code {plait_digest()[:8]})",
        "Python": f"{sys.version_info.major}.{sys.version_info.minor}",
        "Ray": str(version_of("ray")),
    }


def library_versions(libraries: Iterable[str]) -> dict[str, str]:
    """Of those that are installed. A CPU and a CUDA build of one release count as the same."""
    installed = {name: version_of(name) for name in libraries}
    return {name: found.partition("+")[0] for name, found in installed.items() if found}


def differences(theirs: Mapping[str, object], ours: Mapping[str, object], who: str) -> str:
    """As in "Ray 2.60.0, but the driver has 2.61.0". Empty if they agree."""
    return "; ".join(
        f"{name} {version}, but {who} has {ours[name]}"
        for name, version in theirs.items()
        if ours.get(name, version) != version
    )


def requirement() -> str:
    """For pip: Plait from wherever it came from here. The name alone could be another's package."""
    origin = Path(__file__).parents[2].as_uri()
    # A checkout's own egg-info has no installer, and does not say where it came from.
    if version_of("plait") and metadata.distribution("plait").read_text("INSTALLER"):
        if not (direct := metadata.distribution("plait").read_text("direct_url.json")):
            return f"plait=={version_of('plait')}"
        fields = json.loads(direct)
        vcs = fields.get("vcs_info")
        origin = f"{vcs['vcs']}+{fields['url']}@{vcs['commit_id']}" if vcs else fields["url"]
    return f"plait @ {redact(origin)}"
