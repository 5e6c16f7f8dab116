import json
import shutil
import sys
from pathlib import Path

import pytest

from plait.pipelines.models import named_code


@pytest.fixture
def choose(folder, monkeypatch):
    """Writes a model's file beside a copy of nets.py, and gives the override that chooses it."""
    shutil.copy(Path(__file__).with_name("nets.py"), folder)
    (folder / "conf" / "model").mkdir(parents=True)
    monkeypatch.setattr(named_code, "_NAMED", {})

    def choose(target, /, **arguments):
        (folder / "conf/model/net.yaml").write_text(json.dumps({"_target_": target, **arguments}))
        return "model=net"

    yield choose
    for name in ("nets", "package"):
        sys.modules.pop(name, None)
