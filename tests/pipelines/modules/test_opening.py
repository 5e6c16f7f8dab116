"""A stored model calls only what the user has named, and only the code that it was trained as."""

import json
import shutil
import sys

import pytest

from plait.api.composition import App
from plait.errors import InputError
from plait.pipelines.models import named_code
from plait.pipelines.models.folder import open_model
from plait.pipelines.planning.code.modules import import_modules
from tests.launching import run_inline
from tests.pipelines.modules.training import TEXT, folder_of

TRAP = "import pathlib\npathlib.Path('sprung').touch()\n"


@pytest.fixture
def received(choose, folder):
    """A model's folder, as a process that has named nothing finds it."""

    def received(target="nets.Net"):
        trial = run_inline(*TEXT, choose(target), "train.steps=1", "steps.bench=null")
        model = shutil.copytree(folder_of(trial), folder / "received")
        (model / "model.json").chmod(0o600)
        named_code._NAMED.clear()
        del sys.modules["nets"]
        return model

    return received


def test_its_class_is_imported_only_when_it_is_named(received):
    model = received()
    assert {file.suffix for file in model.rglob("*") if file.is_file()} == {".json", ".safetensors"}
    with pytest.raises(InputError, match=r"(?s)needs nets\.Net.*--imports nets"):
        open_model(model)
    assert "nets" not in sys.modules
    import_modules(["nets"])
    assert open_model(model).type.module.name == "nets.Net"


def test_a_function_must_be_named_in_full(received):
    model = received("nets.make")
    import_modules(["nets"])
    with pytest.raises(InputError, match=r"in full: --imports nets\.make"):
        open_model(model)
    import_modules(["nets.make"])
    assert open_model(model).type.module.name == "nets.make"


FORGED = [
    ({"_target_": "trap.Net"}, "'trap' has not been named"),
    ({"_target_": "package.trap.Net"}, "which is not there"),
    ({"_target_": "os.mkdir", "_args_": ["sprung"]}, "'os' has not been named"),
    ({"_target_": "nets.np.save", "_args_": ["sprung", 1]}, "is not an nn.Module"),
    ({"_target_": "torch.nn.functional.torch.save", "_args_": [1, "sprung"]}, "is not an nn"),
    ({"_target_": "nets.torch.jit.ScriptModule"}, "is not an nn.Module"),
    ({"_target_": "nets.Net", "vocab": [{"a": {"_target_": "trap.size"}}]}, "'trap' has not"),
    ({"_target_": "nets.Net", "vocab": "${oc.create:'{_target_: trap.size}'}"}, "cannot hold"),
    ({"_target_": "nets.Wrapper", "trust_remote_code": True}, "would run code from the hub"),
    ({"_target_": "nets.Wrapper", "a": {"_attn_implementation": "a/b"}}, "would run code"),
]


def test_no_other_code_runs(received, folder):
    (folder / "package").mkdir()
    for name, text in {"trap": TRAP, "package/trap": TRAP, "package/__init__": ""}.items():
        (folder / f"{name}.py").write_text(text)
    model = received()
    import_modules(["nets", "package"])
    for config, said in FORGED:
        fields = json.loads((model / "model.json").read_text())
        fields["module"]["config"] = config
        (model / "model.json").write_text(json.dumps(fields))
        with pytest.raises(InputError, match=said):
            open_model(model)
    assert not list(folder.glob("sprung*"))


def test_changed_code_is_refused_until_it_accepts_the_weights(received, folder):
    model = received()
    edited = (folder / "nets.py").read_text().replace("(tokens))[0])", "(tokens))[0] * 2)")
    (folder / "nets.py").write_text(edited)
    import_modules(["nets"])
    with pytest.raises(InputError, match=r"the code of nets\.Net has changed") as raised:
        open_model(model)
    (folder / "nets.py").write_text(f"{edited}\nNet.{raised.value.hint.partition('attribute ')[2]}")
    import_modules(["nets"])
    open_model(model)


def test_a_manifest_from_anothers_run_calls_only_what_is_typed(choose):
    overrides = [*TEXT, choose("nets.make"), f"+tracking.relaunch_of=a{'0' * 31}"]
    with pytest.raises(InputError, match=r"was not launched here, .* calls nets\.make") as raised:
        App().compose(overrides)
    assert App().compose([*overrides, raised.value.hint.split("'")[1]])
