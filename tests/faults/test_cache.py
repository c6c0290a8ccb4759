import pandas as pd
import pytest
from language_models import built, flipped, generated, prompts

import outlast


def flip(name, index):
    row = {"tensor": [name], "site": "cache", "index": index, "fault": "bitflip", "bit": 30}
    return outlast.Schedule.from_frame(pd.DataFrame(row))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gpt2", "cache.1.keys"), ("sliding", "cache.0.values"), ("t5", "cross_cache.1.values")],
)
def test_a_fault_in_the_cache_strikes_the_users_own_generate(kind, name):
    model, x, found = built(kind), prompts(), []
    healthy = generated(model, x)
    for index in 37, 50, 71:
        with flipped(model, "cache", name, index, 30):
            wanted = generated(model, x)
        with outlast.damage(model, flip(name, index)):
            found.append(generated(model, x))
        assert found[-1] == wanted
    assert any(each != healthy for each in found)
    assert generated(model, x) == healthy


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("keys", "such as 'cache.0.keys'"),
        ("cache.2.keys", "no cache.2"),
        ("cross_cache.0.keys", "no cross_cache"),
    ],
)
def test_a_part_that_the_cache_lacks_is_refused(name, message):
    with pytest.raises(outlast.InputError, match=message), outlast.damage(built("gpt2"), flip(name, 0)):
        generated(built("gpt2"), prompts())
