import random

import pytest

from fitserve.chat import TextStream, stops_with_control
from fitserve.protocol.tokens import Token

CONTROL = Token(1, b"<|end|>", control=True)


def random_tokens(rng, data):
    cuts = sorted(rng.choices(range(len(data) + 1), k=len(data) // 2))
    return [Token(0, data[start:end]) for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def test_any_bytes_decode_as_if_whole():
    rng = random.Random(1)
    for _ in range(2000):
        data = b"".join(rng.choices([b"a", "é".encode(), "🚆".encode(), b"\xf0\x9f", b"\x80", b"\xff"], k=8))
        stream = TextStream(rng.choice([[], ["never"], ["éz"]]), keep_control=False)
        text = "".join(map(stream.push, random_tokens(rng, data))) + stream.flush()
        assert text == data.decode(errors="replace")


def test_text_ends_before_the_first_stop_and_only_possible_stops_are_held():
    rng = random.Random(2)
    for _ in range(3000):
        stops = ["".join(rng.choices("abé", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        stream, released, sent = TextStream(stops, keep_control=False), "", b""
        for token in random_tokens(rng, "".join(rng.choices("abéx", k=12)).encode()):
            released += stream.push(token)
            sent += token.piece
            text = sent.decode(errors="ignore")
            found = [text.index(stop) for stop in stops if stop in text]
            assert bool(stream.stopped) == bool(found)
            if found:
                assert released + stream.push(Token(0, b"more")) + stream.flush() == text[: min(found)]
                break
            safe = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in stops))
            assert released == text[:safe]
        else:
            assert released + stream.flush() == text


def test_control_tokens_are_kept_only_on_request():
    assert TextStream([""], keep_control=True).push(CONTROL) == "<|end|>"
    assert TextStream([], keep_control=False).push(CONTROL) == ""


def test_a_hidden_control_token_still_stops_when_named():
    stream = TextStream(["<|end|>"], keep_control=False, control_stops=["<|end|>"])
    assert stream.push(Token(0, b"a<")) + stream.push(CONTROL) == "a<"
    assert stream.stopped


@pytest.mark.parametrize(
    ("stops", "expected", "stopped"),
    [
        (["<|turn|>"], "Hi\n", "<|turn|>"),
        (["<|turn|>user"], "Hi\n", "<|turn|>user"),
        (["\n<|turn|>u", "zzz"], "Hi", "\n<|turn|>u"),
        (["<|turn|>model"], "Hi\nuser!", None),
        (["turn", "|"], "Hi\nuser!", None),
        (["\nuser", "<|turn|>model"], "Hi", "\nuser"),
    ],
)
def test_a_stop_string_may_hold_a_control_token_that_the_text_leaves_out(stops, expected, stopped):
    stream = TextStream(stops, keep_control=False, control_stops=stops_with_control(stops, ["<|turn|>"]))
    tokens = [Token(0, piece.encode(), piece == "<|turn|>") for piece in ("Hi", "\n", "<|turn|>", "us", "er", "!")]
    assert ("".join(map(stream.push, tokens)) + stream.flush(), stream.stopped) == (expected, stopped)
