import pytest

from plait import credentials
from plait.credentials import learn, learn_variables, redact, scrub
from plait.errors import InputError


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
        ("postgresql://db/x?password=abc", "postgresql://db/x?password=***"),
        ("http://host:5000/a@b and me@example.org", "http://host:5000/a@b and me@example.org"),
    ],
)
def test_uris(text, shown):
    assert redact(text) == shown


def test_variables_are_known_by_name_or_by_how_a_manifest_uses_them(monkeypatch):
    hidden = {"HF_TOKEN": "hf_12345678", "PGPASSWORD": "swordfish", "LOGIN": "k3J9-x81Lq0-77ab2"}
    plain = {"RAY_AUTH_TOKEN_PATH": "/run/token", "DATA": "/data/shakespeare.txt", "RUN": "a" * 32}
    for name, value in (hidden | plain | {"DB": "mysql://me:open%20sesame@db"}).items():
        monkeypatch.setenv(name, value)
    learn_variables(["LOGIN", "DATA", "RUN"])
    error = InputError(" ".join([*hidden.values(), *plain.values()]), hint="not open sesame")
    assert str(error) == " ".join(["***"] * 3 + [*plain.values()]) + "\n  not ***"


def test_config_keys_but_not_the_nodes_of_a_model():
    plain = {"pad_token": "<|endoftext|>", "max_tokens": 5, "graph": {"token": "embedding"}}
    learn(config := {"api_key": "0123456789", "db": {"password": "pw1"}, **plain})
    assert scrub(config) == {"api_key": "***", "db": {"password": "***"}, **plain}
    assert redact("0123456789 +db.password=pw1 embedding pw1") == (
        "*** +db.password=*** embedding pw1"
    )
