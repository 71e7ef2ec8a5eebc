import pytest

from eventbus._credentials import Secret
from eventbus._errors import ConfigError


@pytest.mark.parametrize(
    ("raw", "text"),
    [
        (b"word", "word"),
        (b"word\n", "word"),
        (b"\xef\xbb\xbfword\r\n", "word"),
        ("wörd\r\n".encode("utf-16"), "wörd"),
        (b"word\r", "word"),
        (b"one\r\ntwo\r\n\r\n", "one\ntwo"),
        (b" spaced \n", " spaced "),
    ],
)
def test_a_file_reads_clean_however_it_was_saved(tmp_path, raw, text):
    (tmp_path / "secret").write_bytes(raw)
    assert Secret.file(tmp_path / "secret")._read() == text


def test_a_file_is_read_anew_from_where_it_was_first_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    secret = Secret.file("secret")
    monkeypatch.chdir(tmp_path.parent)
    for text in ("hunter1", "hunter2"):
        (tmp_path / "secret").write_text(text)
        assert secret._read() == text
    assert "hunter" not in repr(secret)


@pytest.mark.parametrize(
    ("raw", "complaint"),
    [(None, "No such file"), (b"hunter\xff", "not text"), (b"x" * (5 << 20), "too large")],
    ids=["missing", "binary", "huge"],
)
def test_an_unusable_file_is_named_and_not_quoted(tmp_path, raw, complaint):
    path = tmp_path / "secret"
    if raw:
        path.write_bytes(raw)
    with pytest.raises(ConfigError, match=complaint) as caught:
        Secret.file(path)._read()
    assert str(path) in str(caught.value)
    assert "hunter" not in repr((caught.value, caught.value.__context__))


@pytest.mark.parametrize("make", [Secret.env, Secret.file])
@pytest.mark.parametrize("where", ["", None, 7, "a\0b"])
def test_a_secret_needs_a_name(make, where):
    with pytest.raises(ConfigError, match=r"Secret\."):
        make(where)
