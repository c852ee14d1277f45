import pytest

from antiloop._cli.terminal import printable


@pytest.mark.parametrize(
    ("raw", "shown"),
    [
        ("\x1b[2J", r"\x1b[2J"),
        ("a\rb\x00\x7f", r"a\rb\x00\x7f"),
        ("\x9b31m", r"\x9b31m"),
        ("\u202egnp.exe\u2066", r"\u202egnp.exe\u2066"),
        ("\ud83d", r"\ud83d"),
    ],
)
@pytest.mark.parametrize("keep_layout", [False, True])
def test_dangerous_characters_are_spelled_out(raw, shown, keep_layout):
    assert printable(raw, keep_layout=keep_layout) == shown


def test_layout_is_kept_only_on_request():
    assert printable("a\n\tb") == r"a\n\tb"
    assert printable("a\n\tb", keep_layout=True) == "a\n\tb"


def test_ordinary_text_is_untouched():
    text = "naïve 日本語 שלום 👩\u200d💻 C:\\dir [bold]"
    assert printable(text) == text
