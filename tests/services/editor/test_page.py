"""The editor's page in a real browser. editor/test has the edits as changes of text."""

import json
import shlex
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

import pytest

import plait
from plait.api.composition import App
from plait.api.editing import Editing
from plait.cli import main
from plait.pipelines.models.templates import PACKAGED_MODELS
from plait.pipelines.planning.plan import compile_plan
from plait.services.editor.commands import Conditions
from plait.services.editor.server import serving
from tests.servers import chromium_page

GPT = (PACKAGED_MODELS / "gpt.yaml").read_text()


class Editor:
    """The page, as a user handles it."""

    def __init__(self, page, address):
        self.page, self.complaints = page, []
        self.page.on("pageerror", lambda error: self.complaints.append(error))
        self.page.on("request", lambda sent: address in sent.url or self.complaints.append(sent))
        self.page.on("console", lambda said: "Policy" in said.text and self.complaints.append(said))
        self.page.on("dialog", lambda dialog: dialog.accept())  # That there is unsaved work.
        self.page.goto(address)

    def status(self):
        return self.page.locator("[role=status][aria-busy=false]").inner_text()

    def node(self, id):
        return self.page.locator(f'.react-flow__node[data-id="{id}"]')

    def select(self, first, *more):
        self.press("Show it all")
        for id in (first, *more):
            self.node(id).click(position={"x": 8, "y": 8}, modifiers=["Shift"] * (id != first))

    def wire(self, target, port):
        return self.page.locator(f'.react-flow__edge[data-id="{target} {port}"]')

    def connect(self, source, target, port):
        self.status()
        self.node(source).locator(".source").drag_to(
            self.node(target).get_by_title(port, exact=True), steps=3
        )

    def press(self, *buttons):
        for name in buttons:
            self.status()
            self.page.get_by_role("button", name=name, exact=True).last.click()

    def keys(self, *chords):
        for chord in chords:
            self.page.keyboard.press(chord)

    def enter(self, label, text):
        field = self.page.locator(f'input[aria-label="{label}"]').last
        field.fill(text)
        field.press("Enter")

    def read(self, label):
        self.status()
        return self.page.get_by_label(label, exact=True).text_content()

    def yaml(self):
        return self.page.locator("textarea").input_value()

    def parameters(self):
        return int(self.read("parameters").lstrip("≈ ").replace(",", ""))

    def save(self, name=None):
        self.press("Save")
        if name:
            self.enter("Name", name)
        self.page.locator(".toolbar .tag").first.wait_for(state="detached")

    def assert_totals_are_the_plans(self, capsys):
        capsys.readouterr()
        assert main(shlex.split(self.read("Plan command"))[1:]) == 0
        printed = " ".join(capsys.readouterr().out.split())
        rows = self.page.locator(".totals dl div").all()
        assert len(rows) > 8
        for row in rows:
            assert " ".join(row.locator("dt, dd").all_text_contents()) in printed


@contextmanager
def visiting(address):
    with chromium_page(address.rstrip("/"), 1280, 720) as page:
        yield (editor := Editor(page, address))
    assert editor.complaints == []


@contextmanager
def opened(name, *overrides):
    editing = Editing(name, overrides)
    with serving(editing.document, editing.check, 0) as address, visiting(address) as editor:
        yield editor


@pytest.fixture
def editor(project, start_plait):
    """Of the real command."""
    process = start_plait("edit", "--no-browser")
    with visiting(process.stdout.readline().split()[4]) as editor:
        yield editor
    process.terminate()
    assert process.wait() == 0


def test_a_gated_feed_forward_is_made_mended_saved_and_trained(editor, project, capsys):
    before = editor.parameters()

    editor.press("Open layers", "Open layers.mlp")
    editor.select("layers.mlp.up")
    editor.press("Duplicate")
    editor.enter("Name", "gate")
    editor.select("layers.mlp.act")
    editor.press("Replace")
    editor.enter("Search", "swiglu")
    editor.connect("layers.mlp.gate", "layers.mlp.act", "gate")
    editor.connect("layers.mlp.up", "layers.mlp.act", "up")
    editor.press("Model", "Remove activation")  # Nothing uses that slot any more.
    assert editor.status() == "No mistakes"

    editor.select("layers.mlp.gate")
    editor.enter("out_features", "3 * $width")
    assert editor.status() == "1 mistake"
    assert "differ in width" in " ".join(
        editor.node("layers.mlp.act").locator(".fault").all_text_contents()
    )
    assert editor.wire("layers.mlp.act", "up").text_content() == "float32[batch, time, 512]"
    assert editor.wire("layers.mlp.down", "x").text_content() == ""
    editor.enter("out_features", "$hidden")
    assert editor.status() == "No mistakes"
    editor.save("gated")

    up = next(line for line in GPT.splitlines(keepends=True) if line.startswith("      up:"))
    assert Path("conf/model/gated.yaml").read_text() == (
        GPT.replace("activation: {op: activation.gelu, config: {}}\n", "")
        .replace(up, up + up.replace("up:", "gate:"))
        .replace("{slot: activation, in: up}", "{op: activation.swiglu, in: [gate, up]}")
    )
    assert editor.parameters() == before + 4 * 128 * 512
    editor.assert_totals_are_the_plans(capsys)

    short = ["cluster=none", "train.steps=5", "train.log_every=1", "tracking.log_model=false"]
    assert editor.read("Train command") == "plait run model=gated"
    assert main([*shlex.split(editor.read("Train command"))[1:], *short]) == 0
    metrics = json.loads(next(project.glob("outputs/*/*/result.json")).read_text())["metrics"]
    assert metrics["model/parameters"] == editor.parameters()
    assert metrics["validation/perplexity"] < 900  # A guess among 1,024 tokens has 1,024.
    trained = Editing("last")
    assert trained.document.to_json()["readOnly"]
    assert trained.check("", Conditions())["totals"]["parameters"] == editor.parameters()


@pytest.mark.long
@pytest.mark.parametrize(
    "name", sorted({f.stem for f in PACKAGED_MODELS.glob("*.yaml")} - {"pretrained"})
)
def test_a_packaged_model_opens_and_saves_unchanged_with_a_command_that_plans(folder, name):
    Path("ROWS.csv").write_text("text,label\n" + "".join(f"row {n},{n % 2}\n" for n in range(40)))
    with opened(name) as editor:
        assert editor.status() == "No mistakes"
        while (folded := editor.page.locator('.fold[aria-label^="Open"]')).count():
            folded.first.dispatch_event("click")
        assert editor.page.locator(".port.loose").count() == 0
        editor.save("mine")
        assert (
            Path("conf/model/mine.yaml").read_bytes()
            == (PACKAGED_MODELS / f"{name}.yaml").read_bytes()
        )
        assert editor.parameters() == plait.plan(model=name)["model"]["parameters"]
        if "whisper" in name:
            assert "No packaged data" in editor.page.locator("footer").inner_text()
        else:
            compile_plan(App().compose(shlex.split(editor.read("Train command"))[2:]))


@pytest.mark.long
@pytest.mark.parametrize("name", ["gpt", "smollm2_135m"])
def test_edits_that_only_rearrange_keep_the_model_and_can_all_be_undone(folder, name, capsys):
    with opened(name) as editor:
        start, parameters = editor.yaml(), editor.parameters()
        editor.select("embed")
        editor.keys("F2")
        editor.enter("Name", "table")
        editor.select("norm", "head")
        editor.keys("Control+g")
        editor.enter("Name", "top")
        editor.press("Open layers")
        editor.select("layers.attn_norm", "layers.attn")
        editor.press("Group")
        editor.enter("Name", "mixer")
        editor.press("Show it all")
        editor.wire("layers.mlp", "x").locator(".type").click()
        editor.keys("a")
        editor.enter("Search", "math.neg")
        editor.keys("Control+c", "Control+v", "Delete")
        assert (editor.status(), editor.parameters()) == ("No mistakes", parameters)
        assert "top.head.weight: " in editor.yaml() and "neg_2: {" not in editor.yaml()

        editor.page.get_by_label("Device").select_option(label="T4")
        editor.page.get_by_label("Rows in a batch").fill("40000")
        editor.save("mine")
        assert "Does not fit" in editor.read("Totals")
        editor.page.get_by_label("Precision").select_option("bf16")
        editor.page.get_by_label("Rows in a batch").fill("1")
        editor.assert_totals_are_the_plans(capsys)
        end = editor.yaml()
        editor.select("tokens")
        editor.keys(*["Control+z"] * 6)
        assert editor.yaml() == start
        editor.keys(*["Control+Shift+z"] * 6)
        assert editor.yaml() == end


@pytest.mark.long
def test_unsaved_work_outlasts_a_reload_and_a_change_on_disk(folder):
    (file := Path("mine.yaml")).write_text(GPT)
    with opened("mine.yaml") as editor:
        editor.enter("layers", "2")
        file.write_text(theirs := GPT + "# Theirs.\n")
        editor.page.reload()
        mine = GPT.replace("layers: 4", "layers: 2")
        assert editor.yaml() == mine
        editor.press("Save", "Load the file")
        editor.page.locator(".tag.unsaved").wait_for(state="detached")
        assert editor.yaml() == file.read_text() == theirs
        editor.press("Undo")
        editor.save()
        assert file.read_text() == mine

        editor.page.locator("textarea").fill(half := mine + "oops: [")
        assert editor.status() == "1 mistake" and editor.node("embed").is_visible()
        editor.save()
        assert file.read_text() == half


OWN_OP = '''
from plait.ops import Value, op

@op("my.<img src=x onerror=alert(1)>", formula="<b>x</b>")
def strange(x: Value, *, gain: float = float("inf")) -> Value:
    """<script>document.title = 'run'</script>"""
    return x / (x.shape[-1] // 0)
'''


@pytest.mark.long
def test_a_users_op_is_offered_and_its_words_stay_text(folder, monkeypatch):
    from plait.ops import registry

    monkeypatch.setattr(registry, "_OPS", {**registry.all_ops(), **registry._OPS})
    Path("strange_ops.py").write_text(OWN_OP)
    with opened("new.yaml", "imports=[strange_ops]") as editor:
        editor.select("embed")
        editor.press("Add op")
        assert "<script>document.title" in editor.page.locator("dialog article").inner_text()
        editor.keys("Enter")
        assert editor.status() == "1 mistake" and "ZeroDivisionError" in editor.read("Mistakes")
        assert editor.page.locator("img, b, body script").count() == 0
        with editor.page.expect_download() as download:
            editor.press("Export SVG")
        picture = ElementTree.parse(download.value.path()).getroot()
        assert "my.<img src=x onerror=alert(1)>" in {*picture.itertext()}
        assert all(box.get("fill") for box in picture.iterfind(".//{*}rect"))


@pytest.mark.long
def test_a_hub_model_is_only_shown(folder):
    with opened("hub/distilgpt2") as editor:
        assert editor.parameters() == 81_912_576
        text = editor.yaml()
        editor.select("norm")
        editor.keys("Delete", "Control+s")
        assert editor.yaml() == text and not Path("conf").exists()
