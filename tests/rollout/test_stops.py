"""A stop string ends a completion at the token that completes it, however many tokens are checked at a time."""

import random

import pytest
from transformers import LlamaTokenizer

from rollout.batching.stops import StopStrings
from tests.helpers.models import tiny_tokenizer

CHARACTERS = "ab\n\né鑫🙂"


def byte_fallback_tokenizer():
    """As in Llama 2, Mistral and Phi-3, a newline or a rare character is spelled in byte tokens."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    return LlamaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[])


def first_stop(tokenizer, stop, prompt, tokens, burst):
    stops, row = StopStrings(tokenizer, [stop]), prompt + tokens
    found = (stops.find(row[: at + burst], len(prompt), at) for at in range(len(prompt), len(row), burst))
    return next((end - len(prompt) for end in found if end), None)


@pytest.mark.parametrize("make", [tiny_tokenizer, byte_fallback_tokenizer])
def test_a_stop_is_found_among_characters_of_several_tokens(make):
    rng, tokenizer = random.Random(0), make()
    spelled = {one: tokenizer.encode(one, add_special_tokens=False)[-len(one.encode()) :] for one in CHARACTERS}
    for _ in range(150):
        prompt, text, stop = ("".join(rng.choices(CHARACTERS, k=count)) for count in (3, 14, rng.randint(1, 2)))
        expected = len((text[: text.index(stop)] + stop).encode()) if stop in text else None
        ids = [[token for one in part for token in spelled[one]] for part in (prompt, text)]
        assert [first_stop(tokenizer, stop, *ids, burst) for burst in (1, 3, 16, 64)] == [expected] * 4, (text, stop)
        if expected:
            assert StopStrings(tokenizer, ["?", stop]).at_end(ids[0] + ids[1][:expected], len(ids[0])) == stop


def test_bytes_that_form_no_character_stop_at_one_place_for_every_burst():
    rng, tokenizer = random.Random(0), byte_fallback_tokenizer()
    some = tokenizer.convert_tokens_to_ids(["a", "<0x0A>", "<0xC3>", "<0xA9>", "<0xF0>"])
    rows = [rng.choices(some, k=20) for _ in range(60)]
    found = [{first_stop(tokenizer, "\n", some[:1], row, burst) for burst in (1, 3, 16)} for row in rows]
    assert {len(places) for places in found} == {1}
    assert first_stop(tokenizer, "\n", some[:1], [some[1], some[4], some[0]], 16) == 1
