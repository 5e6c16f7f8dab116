"""What the editor's server reads, checks and writes."""

import json
import shlex
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from plait.api.composition import App
from plait.api.editing import Editing, document_for
from plait.cli import main
from plait.errors import InputError
from plait.pipelines.models.templates import PACKAGED_MODELS
from plait.pipelines.planning.plan import compile_plan
from plait.services.editor.commands import Conditions
from plait.services.editor.document import ChangedOnDisk
from plait.services.editor.server import serving

GPT = (PACKAGED_MODELS / "gpt.yaml").read_text()


def save(document, change=lambda text: text, name=None):
    opened = document.to_json()
    document.save(change(opened["text"]), opened["revision"], name)


def test_every_packaged_file_is_saved_unchanged_and_as_a_copy(folder):
    for number, file in enumerate(PACKAGED_MODELS.rglob("*.yaml")):
        document = document_for(file.relative_to(PACKAGED_MODELS).with_suffix("").as_posix())
        with pytest.raises(InputError, match="read-only"):
            save(document)
        save(document, name=f"copy{number}")
        assert Path(f"conf/model/copy{number}.yaml").read_bytes() == file.read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        b"a: 1\nb: 2\n",
        b"\xef\xbb\xbfa: 1\r\nb: 2\r\n",
        b"c: 3\ra: 1\nd: 4\r\nb: \xc3\xa9\xe2\x80\xa8",
    ],
)
def test_a_file_keeps_its_line_endings_its_mark_its_mode_and_its_link(folder, content):
    (real := Path("real.yaml")).write_bytes(content)
    real.chmod(0o640)
    Path("link.yaml").symlink_to(real)
    document = document_for("link.yaml")
    assert "\r" not in document.to_json()["text"]
    save(document)
    assert real.read_bytes() == content
    save(document, lambda text: text.replace("a: 1", "a: 5"))
    assert real.read_bytes() == content.replace(b"a: 1", b"a: 5")
    assert real.stat().st_mode & 0o777 == 0o640 and Path("link.yaml").is_symlink()


def test_nothing_is_overwritten_unasked_and_nothing_is_written_elsewhere(folder):
    save(document := document_for("gpt"), name="mine")
    revision, file = document.to_json()["revision"], Path("conf/model/mine.yaml")
    file.write_text("theirs: 1\n")
    for name in (None, "mine"):
        with pytest.raises(ChangedOnDisk):
            document.save(GPT, revision, name)
    Path("conf/model/link.yaml").symlink_to(folder / "outside.yaml")
    for name in ("mine", "link", "llama", "../up", "/tmp/x", "a.b", ""):
        with pytest.raises(InputError):
            save(document_for("gpt"), name=name)
    assert file.read_text() == "theirs: 1\n"
    assert {path.name for path in folder.rglob("*.yaml")} == {"mine.yaml", "link.yaml"}


def test_only_the_users_own_page_is_answered(folder):
    def ask(method, path, body=None, **headers):
        connection = HTTPConnection(address.netloc)
        connection.request(method, path, body, headers)
        with connection.getresponse() as reply:
            return reply.status, reply.read(), reply.headers

    document = document_for("gpt")
    request = json.dumps({"text": GPT, "revision": "", "name": "mine"})
    with serving(document, None, 0) as url:
        address = urlsplit(url)
        assert address.hostname == "127.0.0.1"
        assert ask("POST", "/api/save", request)[0] == 403
        assert (
            ask("POST", f"{address.path}api/save", request, Origin="http://127.0.0.1:1")[0] == 403
        )
        assert not Path("conf").exists()
        assert ask("GET", f"{address.path}../server.py")[0] == 404
        assert [ask("POST", f"{address.path}api/save", bad)[0] for bad in ("[", "{}", b"\xff")] == [
            400
        ] * 3
        status, _, headers = ask("GET", address.path)
        assert status == 200 and "default-src 'self'" in headers["Content-Security-Policy"]
        assert b"@xyflow/react" in ask("GET", f"{address.path}licences.txt")[1]


DRAFTS = [
    ("heads: 4", "heads: 3", [["layers.attn.q"], ["layers.attn.k"], ["layers.attn.v"]], "3 heads"),
    ("op: shape.merge_heads", "op: shape.merge_head", [["layers.attn.merge"]], "merge_heads"),
    ("tied: true", "tied: true\nspare: 1", [[]], "model.spare"),
    ("in: positions,", "inn: positions,", [[]], "model.graph.drop.inn"),
    ("in: merge,", "inn: merge,", [[]], "model.definitions.self_attention.graph.out.inn"),
    ("tokens: {dtype: int64", "tokens: {dtype: int", [[]], "model.inputs.tokens.dtype"),
    ("  block:", "  spare: {graph: {}}\n  block:", [[]], "should not be empty"),
    ("tied: true", "tied: [", [[]], "is not valid YAML"),
    ("tied: true", "tied: ${nowhere}", [[]], "nowhere"),
    ("tied: true", "defaults: [gtp]", [[]], "did you mean 'gpt'"),
    ("tied: true", "_target_: my.Net", [[]], "my.Net"),
    (GPT, "", [[], []], "model.graph"),
]


def test_a_draft_is_answered_with_its_mistakes_and_their_nodes(folder):
    editing = Editing("gpt")
    for old, new, nodes, words in DRAFTS:
        faults = editing.check(GPT.replace(old, new), Conditions())["faults"]
        assert [fault["nodes"] for fault in faults] == nodes and words in str(faults)

    nodes = editing.check(GPT.replace("in: merge,", "inn: merge,"), Conditions())["nodes"]
    assert nodes["layers.attn.merge"]["outputs"] and not nodes["layers.attn.drop"]["outputs"]
    nodes = editing.check(GPT, Conditions())["nodes"]
    assert nodes["layers.attn.qkv"]["outputs"]["k"] == "float32[batch, time, 128]"
    costs = nodes["layers.mlp.up"]["costs"]
    assert costs["parameters"]["amount"] == 4 * 128 * 512
    assert costs["flops"]["amount"] == 2 * 64 * 4 * 128 * 512


def test_the_command_trains_a_file_wherever_it_is(folder):
    (file := Path("my models/it's small.yml")).parent.mkdir()
    file.write_text(text := "defaults: [llama, _self_]\nlayers: 1\n")
    editing = Editing(str(file), ["experiment=mixtral"])  # Which has two layers.
    command = shlex.split(editing.check(text, Conditions())["run"]["line"])
    model = compile_plan(App().compose(command[2:])).types["model"]
    assert App().files(command[2:]) == [(Path(), str(file))]  # What a job is sent.
    assert model.graph().layers == ("layers.0",) and "experts" not in model.spec.settings


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("net.yaml", "net.yaml is the torch module my_file.Net"),
        ("pretrained", "pretrained has no graph"),
        ("no/folder.yaml", "there is no folder"),
        ("model=llama", "plait edit llama"),
    ],
)
def test_what_has_no_graph_to_edit_is_refused_by_name(folder, capsys, arguments, words):
    Path("net.yaml").write_text("_target_: my_file.Net\nwidth: 4\n")
    assert main(["edit", arguments]) == 2
    assert words in capsys.readouterr().err
