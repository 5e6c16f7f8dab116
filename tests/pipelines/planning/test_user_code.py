"""A user's step or op is keyed by the code that runs, and by the files that it names."""

import os
import sys
from pathlib import Path

import pytest

import plait
from plait.cli import main
from plait.errors import InputError, StepError
from plait.ops import registry
from plait.pipelines import step
from tests.launching import TINY, logged_folder, run_inline, states

ALONE = ["pipeline=own", "experiment=own"]
ANSWER = """
import pathlib, plait
K = {}

@plait.step("my.answer")
class Answer(plait.Step):
    def run(self, context, after: plait.Artifact = None):
        from offsets import OFFSET
        context.report({{"answer": K + OFFSET}})

@plait.step("my.editor")
class Editor(plait.Step):
    def run(self, context):
        for file in (pathlib.Path("asking.py"), pathlib.Path("offsets.py")):
            file.write_text(file.read_text().replace("K = 1\\n", "K = 222\\n", 1).replace("OFFSET = 0", "OFFSET = 1000" if file.stem == "offsets" else "OFFSET = 0"))
"""
WORDS = """
import pathlib, plait

@plait.step("my.words")
class Words(plait.Step):
    path: str
    version: str = "a setting like any other"
    then: str | None = None

    def run(self, context):
        path = pathlib.Path(self.path)
        files = path.iterdir() if path.is_dir() else [path]
        context.report({"words": sum(len(file.read_text().split()) for file in files)})
        if self.then:
            path.write_text(self.then)
"""
SCALED = "import plait\n@plait.op('my.scaled'{1})\ndef scaled(x):\n    return x * {0}\n"
WITH_SCALED = [*TINY, "imports=[scaling]", "model.activation.op=my.scaled"]


@pytest.fixture
def write(folder, monkeypatch):
    """Writes a user's modules, in a project whose pipeline has only the steps that a test adds."""
    registry.all_ops(), step.all_steps()
    monkeypatch.setattr(registry, "_OPS", dict(registry._OPS))
    monkeypatch.setattr(step, "_STEPS", dict(step._STEPS))
    for group in ("pipeline", "experiment"):
        (folder / "conf" / group).mkdir(parents=True)
        (folder / "conf" / group / "own.yaml").write_text("# @package _global_\nsteps: {}\n")

    def write(**modules):
        for name, source in modules.items():
            (folder / f"{name}.py").write_text(source)

    yield write
    for file in folder.rglob("*.py"):
        sys.modules.pop(file.stem, None)


def outcome(metric, *overrides):
    result = run_inline(*ALONE, *overrides).result
    return result.metrics[metric], list(result.steps.values())[-1].state


def test_a_step_reruns_for_its_code_and_not_for_its_comments_or_file_name(write):
    def answer(module="asking.py"):
        return outcome("answer", f"imports=[{module}]", "+steps.ask.op=my.answer")

    write(asking=ANSWER.format(1), offsets="OFFSET = 0")
    assert answer() == (1, "ran")
    write(asking=ANSWER.format("(1)  # Only a comment.\n\n"))
    assert answer() == (1, "cached")
    write(asking=ANSWER.format(2))
    assert answer() == (2, "ran")
    write(offsets="OFFSET = 5")
    assert answer() == (7, "ran")
    del step._STEPS["my.answer"], step._STEPS["my.editor"]
    Path("asking.py").rename("moved.py")
    assert answer("moved.py") == (7, "cached")


@pytest.mark.parametrize("cluster", ["none", "local"])
def test_an_edit_during_a_launch_takes_effect_in_the_next(write, project, request, cluster):
    if cluster == "local":
        request.getfixturevalue("ray_cluster")
    write(asking=ANSWER.format(1), offsets="OFFSET = 0")
    steps = ["+steps.first.op=my.editor", "+steps.ask={op: my.answer, in: first}"]
    for expected in (1, 1222):
        result = plait.run([*ALONE, f"cluster={cluster}", "imports=[asking]", *steps])
        assert (result["metrics"]["answer"], states(result)["ask"]) == (expected, "ran")


def test_a_module_that_the_program_imported_before_an_edit_is_imported_anew(write, folder):
    write(asking=ANSWER.format(1), offsets="OFFSET = 0")
    sys.path.insert(0, str(folder))
    __import__("asking")
    write(asking=ANSWER.format(2))
    assert outcome("answer", "+steps.ask.op=my.answer") == (2, "ran")


def test_a_step_in_a_notebook_reruns_when_a_value_that_it_uses_changes(write):
    cell = {"__name__": "notebook"}
    exec(ANSWER.format(1).replace("from offsets import OFFSET", "OFFSET = offset()"), cell)
    exec("def offset(): return 0", cell)
    for change, expected in (("", (1, "ran")), ("UNUSED = 3", (1, "cached")), ("@plait.op('my.unrelated')\ndef report(x): return x", (1, "cached")), ("K = 2", (2, "ran")), ("def offset(): return 5", (7, "ran"))):  # fmt: skip
        exec(change, cell)
        assert outcome("answer", "+steps.ask.op=my.answer") == expected


@pytest.mark.parametrize("path", ["words.txt", "texts"])
def test_a_step_reruns_when_a_file_that_it_names_changes(write, folder, path):
    write(counting=WORDS)
    (folder / "texts").mkdir()
    file = folder / (path if "." in path else "texts/words.txt")
    count = ["imports=[counting]", f"+steps.count={{op: my.words, config: {{path: {path}}}}}"]
    file.write_text("one two")
    before = file.stat()
    assert [outcome("words", *count) for _ in range(2)] == [(2, "ran"), (2, "cached")]
    file.write_text("o n e t")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert outcome("words", *count) == (4, "ran")


def test_a_result_is_not_reused_if_its_file_changed_meanwhile(write, folder):
    write(counting=WORDS)
    count = [
        "imports=[counting]",
        "+steps.count={op: my.words, config: {path: words.txt, then: x}}",
    ]
    for _ in range(2):
        (folder / "words.txt").write_text("one two")
        assert outcome("words", *count) == (2, "ran")


def test_two_modules_of_one_name_are_refused(write, folder):
    (folder / "other").mkdir()
    for file in ("scaling.py", "other/scaling.py"):
        (folder / file).write_text("")
    with pytest.raises(InputError, match=r"scaling\.py has the name of another module"):
        run_inline(*TINY, "imports=[scaling.py,other/scaling.py]")


def test_editing_an_op_retrains_and_an_unused_op_does_not(write):
    def ran(*overrides):
        return {name for name, state in states(run_inline(*overrides)).items() if state == "ran"}

    ran(*TINY)
    write(scaling=SCALED.format(2, ""))
    assert ran(*TINY, "imports=[scaling]") == set()
    assert ran(*WITH_SCALED) == {"model", "train", "bench"}
    write(scaling=SCALED.format("(1 + 1)", ""))
    assert ran(*WITH_SCALED) == set()
    write(scaling=SCALED.format(3, ""))
    assert ran(*WITH_SCALED) == {"model", "train", "bench"}


def test_a_model_opens_only_with_the_op_that_it_was_saved_with(write, project, start_plait, capsys):
    write(scaling=SCALED.format(2, ""))
    result = plait.run([*WITH_SCALED, "cluster=none"])
    run, model = result["run_id"], result["steps"]["train"]["path"]

    # Each in a new process, in which nothing has been imported.
    def command(*arguments):
        process = start_plait(*arguments)
        return "".join(process.communicate()), process.returncode

    assert command("generate", run, "--prompt", "the")[1] == 0
    printed, status = command("generate", model, "--prompt", "the")
    assert status == 2 and "'scaling'" in printed and "--imports" in printed
    assert "my.scaled" in command("ops", "my.scaled", "--imports", "scaling.py")[0]

    write(scaling=SCALED.format(3, ""))
    assert main(["export", run, "--format", "torch", "--out", "out"]) == 2
    accepts = capsys.readouterr().err.split('@op("my.scaled"')[1].rstrip(")\n")
    with pytest.raises(InputError, match="now traces to another graph"):
        run_inline(*WITH_SCALED, "train.steps=12", f"checkpoint.resume={run}")
    write(scaling=SCALED.format(3, accepts))
    assert main(["export", run, "--format", "torch", "--out", "out"]) == 0


def test_logged_models_with_modules_of_one_name_each_run_their_own(write, project, mlflow):
    from mlflow.pyfunc import load_model

    folders = []
    for factor in (30, -30):
        write(scaling=SCALED.format("factor()", "") + "def factor():\n    from factors import F\n    return F\n", factors=f"F = {factor}")  # fmt: skip
        run = plait.run([*WITH_SCALED, "cluster=none", "train.steps=40", "optimizer.lr=0.01"])[
            "run_id"
        ]
        folders.append(str(logged_folder(mlflow, run)))

    def text(model, tokens):
        return model.predict(["the qu"], {"max_tokens": tokens, "temperature": 0.0})[0]

    first = load_model(folders[0])
    alone = text(first, 30)
    second = load_model(folders[1])
    assert text(second, 30) == text(load_model(folders[1]), 30) != alone
    assert text(first, 29) == alone[:29]
    assert (
        sys.modules["factors"].F == -30 and Path(sys.modules["scaling"].__file__).parent == project
    )


def test_breakpoint_stops_in_this_process_and_says_so_on_ray(
    write, project, start_plait, ray_cluster
):
    write(asking=ANSWER.format(7).replace("from offsets import OFFSET", "OFFSET = 0; breakpoint()"))
    ask = [*ALONE, "imports=[asking]", "+steps.ask.op=my.answer"]
    with pytest.raises(
        StepError, match=r"asking\.py:8 cannot stop in a Ray worker\n.*cluster=none"
    ):
        plait.run(ask)
    process = start_plait("run", *ask, "cluster=none", stdin=-1)
    printed, _ = process.communicate("p K * 6\ncontinue\n")
    assert process.returncode == 0 and "(Pdb) 42" in printed


def test_several_workers_need_ray(project):
    with pytest.raises(InputError, match="needs 2 workers, and cluster=none has only this process"):
        plait.run([*TINY, "cluster=none", "train.workers=2"])
