from itertools import combinations

import numpy as np
import pytest
import torch

from outlast.faults.words import as_words
from outlast.hardening.cyclic import SPARE_BITS, code_for
from outlast.hardening.syndromes import find_errors

CODES = [("spare-bits", dtype) for dtype in SPARE_BITS]
CODES += [("secded", dtype) for dtype in (torch.float64, *SPARE_BITS, torch.int32, torch.int64)]
DISTANCES = {torch.float32: 8, torch.float16: 3, torch.bfloat16: 3}


def stored(code, values):
    if code.inline:
        words = code.embed(values)
        return words, words
    return values.clone(), code.remainder(values).to(torch.int8)


def with_errors(code, value, count):
    """One sound word, and that word under every pattern of `count` errors among the bits of its code."""
    word, check = stored(code, torch.tensor([value], dtype=code.dtype))
    bits = [(1 << bit, 0) for bit in code.layout.protected]
    bits += [(1 << bit, 0) if code.inline else (0, 1 << bit) for bit in range(code.check_bits)]
    patterns = [tuple(map(sum, zip(*each, strict=True))) for each in combinations(bits, count)]
    in_word, in_check = (torch.tensor(column, dtype=torch.uint64) for column in zip(*patterns, strict=True))
    words = (as_words(word) ^ in_word.view(torch.int64).to(as_words(word).dtype)).view(code.dtype)
    return word, words, words if code.inline else check ^ in_check.view(torch.int64).to(torch.int8)


@pytest.mark.parametrize(("name", "dtype"), CODES)
@pytest.mark.parametrize("value", [0.0, 0.0371, -1.5])
def test_every_pattern_within_reach_is_corrected_to_the_bit(name, dtype, value):
    code = code_for(name, dtype)
    for count in range(1, code.layout.corrects + 1):
        word, words, checks = with_errors(code, value, count)
        corrected, lost = code.correct(words, checks)
        assert (as_words(corrected) == as_words(word)).all()
        assert not lost.any()


@pytest.mark.parametrize(("name", "dtype"), CODES)
def test_the_distance_is_the_one_claimed(name, dtype):
    code, distance = code_for(name, dtype), DISTANCES[dtype] if name == "spare-bits" else 4
    if code.inline:  # Every codeword, by long division done one bit at a time.
        layout, weights = code.layout, []
        for message in range(1, 2 ** len(layout.protected)):
            rest = message << code.check_bits
            for bit in reversed(range(len(layout.protected))):
                rest ^= layout.generator << bit if rest >> (bit + code.check_bits) else 0
            weights.append(message.bit_count() + rest.bit_count())
        assert min(weights) == distance
    for count in range(1, min(distance, 4)):
        assert code.syndromes(*with_errors(code, 0.3, count)[1:]).all()


@pytest.mark.parametrize(("name", "dtype"), [("spare-bits", torch.float32), *CODES[3:]])
def test_one_error_too_many_is_known_to_be_lost(name, dtype):
    code = code_for(name, dtype)
    _, words, checks = with_errors(code, 0.0371, code.layout.corrects + 1)
    assert code.correct(words, checks)[1].all()


@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 5), (torch.float16, 2), (torch.bfloat16, 2)])
def test_a_wrong_guess_stays_under_two(dtype, count):
    code = code_for("spare-bits", dtype)
    corrected, lost = code.correct(*with_errors(code, 0.0371, count)[1:])
    assert (corrected[~lost].abs() < 2).all()


@pytest.mark.parametrize("dtype", DISTANCES)
def test_making_room_moves_a_weight_by_rounding_only(dtype):
    code, limits = code_for("spare-bits", dtype), torch.finfo(dtype)
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(20_000, generator=generator) * 10 ** torch.linspace(-3, 3, 20_000)
    values = torch.cat(
        [values, torch.tensor([0, -0.0, -limits.tiny * limits.eps, limits.max, limits.min])]
    ).to(dtype)
    words = code.embed(values)
    error = (words.double() - values.double()).abs()
    assert (error[:-2] <= code.rounding * values[:-2].double().abs() + 2 * limits.tiny).all()
    assert words.isfinite().all()
    assert not as_words(words[-5:-2]).any()
    assert not code.syndromes(words, words).any()
    assert torch.equal(
        code.embed(words[:-5].clone())[words[:-5].abs() > 0.001], words[:-5][words[:-5].abs() > 0.001]
    )
    assert abs((words[:-5].double() / values[:-5].double()).nanmean() - 1) < code.rounding / 10


@pytest.mark.parametrize(("name", "dtype"), CODES)
def test_the_compiled_check_finds_what_the_tables_find(name, dtype):
    code, generator = code_for(name, dtype), torch.Generator().manual_seed(1)
    words, checks = stored(code, torch.randn(71, 113, generator=generator).to(dtype))
    assert not len(find_errors(code, words, checks))
    noise = torch.randint(-(2**63), 2**63 - 1, words.shape, generator=generator).to(as_words(words).dtype)
    as_words(words)[20:] ^= noise[20:]
    expected = code.syndromes(words.T, checks.T).flatten().nonzero()[:, 0]
    assert len(expected) > 4000
    assert find_errors(code, words.T, checks.T).tolist() == expected.tolist()


@pytest.mark.parametrize("count", [1, 2])
def test_a_block_of_eight_bytes_corrects_any_one_error_and_detects_any_two(count):
    code, block = code_for("secded", torch.int8), torch.tensor([3, -128, 127, 0, -1, 77, -20, 9]).char()
    sound = np.unpackbits(np.append(block.numpy(), code.remainder(block).char().numpy()).view(np.uint8))
    patterns = np.array(list(combinations(range(72), count)))
    struck = np.tile(sound, (len(patterns), 1))
    struck[np.arange(len(patterns))[:, None], patterns] ^= 1
    struck = torch.from_numpy(np.packbits(struck, axis=1).view(np.int8))
    corrected, lost = code.correct(struck[:, :8], struck[:, 8])
    assert (lost == (count == 2)).all()
    assert count == 2 or (corrected == block).all()
    assert len(find_errors(code, struck[:, :8], struck[:, 8])) == len(patterns)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.int64])
def test_dec_corrects_any_two_errors_and_any_run_of_six(dtype):
    code, raw = code_for("dec", dtype), np.random.default_rng(0).integers(256, size=24, dtype=np.uint8)
    block = torch.from_numpy(raw).view(dtype)
    checks = code.remainder(block).to(torch.int16).numpy().view(np.uint8)
    runs = [range(first, first + size) for size in (1, 3, 4, 5, 6) for first in range(209 - size)]
    patterns = [*combinations(range(208), 2), *runs]
    struck = np.tile(np.unpackbits(np.append(checks, raw), bitorder="little"), (len(patterns), 1))
    for own, pattern in zip(struck, patterns, strict=True):
        own[list(pattern)] ^= 1
    struck = torch.from_numpy(np.packbits(struck, axis=1, bitorder="little"))
    words, checks = struck[:, 2:].contiguous().view(dtype), struck[:, :2].flatten().view(torch.int16)
    corrected, lost = code.correct(words, checks)
    assert not lost.any()
    assert (corrected.view(torch.uint8) == block.view(torch.uint8)).all()
    assert len(find_errors(code, words, checks)) == len(patterns)
