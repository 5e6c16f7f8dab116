import html
import json
import random
import shlex
import string
from urllib.parse import quote

import pytest
import yaml

from plait import credentials
from plait.api.composition import App
from plait.credentials import known_in, learn, learn_variable, redact, scrub
from plait.errors import InputError
from plait.pipelines.planning.plan import compile_plan
from plait.services.launcher import Launcher
from plait.services.tracking import provenance
from tests.launching import TINY

SLASHED = "q8Zr/T1mmade0up+Kk7w/Yb3xNotAKey9Lw2c"


@pytest.fixture(autouse=True)
def _nothing_learnt(monkeypatch):
    monkeypatch.setattr(credentials, "_learnt", set())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql+psycopg2://me:p%40ss@db:5432/x", "postgresql+psycopg2://me:***@db:5432/x"),
        ("at 'http://me:a@b@host/path?q=1'", "at 'http://me:***@host/path?q=1'"),
        ("https://ghp_abc@host/repo", "https://***@host/repo"),
        ("https://h/f?X-Amz-Signature=ab12&rows=5", "https://h/f?X-Amz-Signature=***&rows=5"),
        ("https://h/f?key=ab12&sort_key=age", "https://h/f?key=***&sort_key=age"),
        ("postgresql://db/x?password=abc", "postgresql://db/x?password=***"),
        ("Server=db;Pwd=abc;Timeout=5", "Server=db;Pwd=***;Timeout=5"),
        ("curl -H 'Authorization: Bearer a.b/c=' h", "curl -H 'Authorization: Bearer ***' h"),
        ("https://hooks.slack.com/services/T0/B0/xyz", "https://hooks.slack.com/services/***"),
        (f"use sk-{'aB1' * 8}, hf_{'a' * 34}.", "use ***, ***."),
    ],
)
def test_credentials_that_show_what_they_are(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize(
    "text",
    [
        "http://host:5000/a@b and me@example.org",
        "postgresql://me:${oc.env:PW}@db and http://${oc.env:ME}:${oc.env:PW}@h",
        'f"https://{user}:{password}@host/?token={token}"',
        "sk-learn-compatible-estimators-2 and hf_hub_download",
    ],
)
def test_text_that_holds_none(text):
    assert redact(text) == text and not known_in(text)


def test_variables_are_known_by_name_or_by_how_a_manifest_uses_them(monkeypatch, tmp_path):
    hidden = {"HF_TOKEN": "hf_12345678", "PGPASSWORD": "swordfish", "OPENAI_KEY": "lowercased"}
    hidden |= {"LOGIN": "k3J9-x81Lq0-77ab2", "CLOUD": SLASHED, "ROOTED": f"/{SLASHED}x"}
    plain = {"RAY_AUTH_TOKEN_PATH": "/run/token", "DATA": f"{tmp_path}/new", "PWD": str(tmp_path)}
    plain |= {"BUCKET": "s3://a-bucket/of/some/length", "RAY_AUTH_MODE": "disabled"}
    plain |= {"COOKIE_DOMAIN": "localhost"}
    for name, value in (hidden | plain | {"DB": "mysql://me:open%20sesame@db"}).items():
        monkeypatch.setenv(name, value)
    for name in ("LOGIN", "CLOUD", "ROOTED", "DATA", "BUCKET"):
        learn_variable(name)
    error = InputError(" ".join([*hidden.values(), *plain.values()]), hint="not open sesame")
    assert str(error) == " ".join(["***"] * 6 + [*plain.values()]) + "\n  not ***"


@pytest.mark.parametrize(
    "key",
    [
        "api_key",
        "apiKey",
        "X-Api-Key",
        "openai_key",
        "slack_token",
        "slackToken",
        "token",
        "Authorization",
        "Cookie",
        "auth",
        "password",
        "db_password",
        "password2",
        "db_pass",
        "pwd",
        "passphrase",
        "client_secret",
        "secret_key_base",
        "aws_access_key_id",
        "webhook_url",
        "github_pat",
        "key",
    ],
)
def test_keys_that_name_a_credential(key):
    learn({"service": {key: "made-up-0123456789"}})
    assert scrub({key: "another-made-up-77"}) == {key: "***"}
    assert redact("it said made-up-0123456789") == "it said ***"


def test_keys_that_do_not():
    plain = {"pad_token": "endoftext", "tool_token": "<|tool|>", "max_tokens": 5, "key": "name"}
    plain |= {"sort_key": "created_at", "password_file": "pw.txt", "low_pass": 4000}
    plain |= {"class_token": True, "api_key": None, "token": "${oc.env:T}", "secret_dim": 64}
    plain |= {"model": {"graph": {"token": "embedding"}}, "steps": {"secret": {"op": "my.secret"}}}
    learn(plain)
    assert scrub(plain) == plain and not credentials._learnt


def test_numbers_lists_and_mappings_of_credentials():
    config = {"password": 1234, "db": {"passwd": 84736251}, "api_keys": ["first-made-up"]}
    config |= {"secrets": {"hub": "second-made-up", "user": "me"}}
    learn(config | {"headers": {"Authorization": "Bearer third-made-up"}})
    assert scrub(config) == {
        "password": "***",
        "db": {"passwd": "***"},
        "api_keys": ["***"],
        "secrets": {"hub": "***", "user": "me"},
    }
    said = "+password=1_234 1234 rows, loss 0.84736251, login 84736251, third-made-up"
    assert redact(said) == "+password=*** 1234 rows, loss 0.84736251, login ***, ***"


def test_short_values_and_plain_words_are_hidden_only_beside_their_keys():
    learn({"db": {"password": "pw1"}, "phase_key": "validation"})
    said = "+db.password=pw1 pw1 phase_key: validation validation/loss"
    assert redact(said) == "+db.password=*** pw1 phase_key: *** validation/loss"


def test_a_credential_is_found_however_it_is_escaped():
    draw = random.Random(0)
    for _ in range(50):
        secret = "Aa" + "".join(draw.choices(string.punctuation + "é ", k=12)) + "Zz"
        learn({"password": secret})
        for escape in (str, repr, json.dumps, html.escape, quote, shlex.quote):
            assert "Aa" not in redact(escape(secret)), (secret, escape)


def test_another_process_can_learn_what_a_text_holds(monkeypatch):
    monkeypatch.setenv("WHO", "someone")
    learn({"password": "pw1", "api_key": "not-in-the-text", "token": "long-enough"})
    learn_variable("WHO", key="login")
    found = known_in(text := str({"password": "pw1", "login": "someone", "note": "long-enough"}))
    assert not known_in("pw1 and someone")
    monkeypatch.setattr(credentials, "_learnt", set())
    learn(found)
    assert yaml.safe_load(redact(text)) == dict.fromkeys(["password", "login", "note"], "***")
    assert redact("not-in-the-text") == "not-in-the-text"


def test_a_variable_is_logged_as_its_reference_unless_it_is_ordinary(folder, monkeypatch):
    (folder / "mine.py").write_text(
        "import plait\n@plait.step('my.settings')\nclass Any(plait.Step):\n"
        "    given: dict\n    def run(self, context): pass\n"
    )
    private = {"cloud": SLASHED, "login": "hunter2", "url": "https://h.invalid/T0/hook"}
    ordinary = {"rate": "0.5", "words": "text.txt", "source": "a" * 32}
    for key, value in (private | ordinary | {"name": "trial one", "pw": "a/b"}).items():
        monkeypatch.setenv(f"V_{key}_", value)
    given = {key: f"${{oc.env:V_{key}_}}" for key in private | ordinary}
    given["db"] = "mysql://me:${oc.env:V_pw_}@db"
    overrides = [f"+steps.mine.config.given.{key}='{text}'" for key, text in given.items()]
    overrides += ["imports=[mine.py]", "+steps.mine.op=my.settings", "name=${oc.env:V_name_}"]
    plan = compile_plan(App().compose([*TINY, *overrides]))

    assert plan.steps["mine"].step.given == {**private, **ordinary, "db": "mysql://me:a/b@db"}
    manifest, params = scrub(plan.source.linked), scrub(provenance.params(plan))
    assert manifest["steps"]["mine"]["config"]["given"] == given | ordinary
    assert {key: params[f"steps.mine.config.given.{key}"] for key in given} == given | ordinary
    assert manifest["name"] == "trial one"
    assert not provenance.Provenance.of(plan, Launcher(user="me"), {}).hidden
    stored = json.dumps(scrub(plan.steps["mine"].step.model_dump()))
    assert not [value for value in (*private.values(), "a/b") if value in stored]
