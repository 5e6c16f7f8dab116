"""Which of the user's modules go to MLflow with a model."""

import subprocess
import sys

import pytest

import plait
from plait.api.composition import App
from plait.errors import InputError
from plait.ops import registry
from plait.pipelines.planning.plan import compile_plan
from plait.services.tracking.model_code import model_code
from tests.launching import TINY, logged_folder

SECRET = "made-up-0123456789abcdef"
GATE = "import plait\n{}\n@plait.op('my.gate')\ndef gate(x):\n    return x * 2\n"
USES_IT = "model.activation.op=my.gate"


@pytest.fixture
def write(folder, monkeypatch):
    registry.all_ops()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)

    yield write
    for name, module in list(sys.modules.items()):
        if str(folder) in str(vars(module).get("__spec__")):
            del sys.modules[name]


def bundled(*overrides):
    plan = compile_plan(App().compose([*TINY, *overrides]))
    code = model_code(plan, plan.types["train"])
    return code.imports, set(code.files)


@pytest.mark.long
def test_only_what_the_graph_needs_is_logged_and_it_is_enough(write, mlflow, tmp_path_factory):
    write(
        {
            "everything.py": "import settings, unused\nimport layers.gating\n",
            "settings.py": f"API_KEY = {SECRET!r}\n",
            "unused.py": GATE.format("import settings").replace("my.gate", "my.unused"),
            "layers/__init__.py": "",
            "layers/gating.py": GATE.format("from . import sizes\nimport constants"),
            "layers/sizes.py": "",
            "layers/other.py": "",
            "constants.py": "",
        }
    )
    assert bundled("imports=[everything]") == ((), set())
    run = plait.run([*TINY, "cluster=none", "imports=[everything]", USES_IT])["run_id"]
    model = logged_folder(mlflow, run)
    logged = {path.relative_to(model / "code").as_posix() for path in model.rglob("*.py")}
    assert logged == {"layers/__init__.py", "layers/gating.py", "layers/sizes.py", "constants.py"}
    script = f"import mlflow; mlflow.pyfunc.load_model({str(model)!r}).predict(['the'])"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path_factory.mktemp("away"), check=True)


def test_an_op_that_is_made_of_another_modules_function_takes_both(write):
    write(
        {
            "plain.py": "def double(x):\n    return x * 2\n",
            "declaring.py": "import plait, plain\ngate = plait.op('my.gate')(plain.double)\n",
        }
    )
    assert bundled("imports=[declaring.py]", USES_IT) == (
        ("declaring",),
        {"declaring.py", "plain.py"},
    )


@pytest.mark.parametrize(
    "line",
    [
        f"known = {{'anything': {SECRET!r}}}",
        "API_KEY = 'sk-not-in-the-environment'",
        "client = dict(password='hunter2hunter2')",
        "URL = 'postgresql://me:hunter2@localhost/db'",
    ],
)
def test_a_needed_module_with_a_credential_is_refused_before_any_step(
    write, project, monkeypatch, line
):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    write({"gating.py": GATE.format("import settings"), "settings.py": f"\n{line}\n"})
    with pytest.raises(InputError, match=r"settings\.py:2 holds a credential"):
        plait.run([*TINY, "cluster=none", "imports=[gating]", USES_IT])
    assert not list(project.glob(".plait/store/artifacts/*"))


def test_reading_a_credential_is_not_holding_one(write):
    lines = "import os\nAPI_KEY = os.environ.get('X')\nURL = f'https://me:{API_KEY}@localhost'"
    write({"gating.py": GATE.format(f"{lines}\nPAD_TOKEN = '<|endoftext|>'\ntoken = 'embedding'")})
    assert bundled("imports=[gating]", USES_IT) == (("gating",), {"gating.py"})
