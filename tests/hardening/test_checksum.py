"""A checksum's alarm, held to edits of the raw bytes."""

import copy
import pickle
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from faults.formats import BUILDERS, INPUTS, built, network, raw_bytes
from hardening.shortcuts import hardened
from torch import nn

import outlast
from outlast.copying import copied
from outlast.hardening.description import describe

WEAR = outlast.Wear("bitflip", when=outlast.Exactly(count=1))


def heard(model, x=INPUTS):
    with outlast.alarms(model) as alarms, torch.no_grad():
        model(x)
    return alarms


def summed(methods="checksum", **options):
    return hardened(network(), methods, WEAR, INPUTS, **options)


@pytest.mark.parametrize("name", BUILDERS)
def test_a_burst_anywhere_raises_the_alarm_in_the_model_and_its_copies(name, tmp_path):
    model, x = built(name)
    tough = hardened(model, "checksum", WEAR, x)
    twins = [tough, copy.deepcopy(tough), copied(tough)]
    if name != "uint4 packed":
        outlast.save(tough, tmp_path / "model.safetensors")
        twins.append(outlast.load(tmp_path, like=model))
    for twin in twins:
        for tensor in outlast.inventory(model).tensor:
            assert not heard(twin, x).any
            memory = raw_bytes(twin, tensor)
            memory[-1] ^= 0b111
            alarms = heard(twin, x)
            memory[-1] ^= 0b111
            assert (alarms.rows.tolist(), alarms.any, list(alarms.by)) == ([True] * 6, True, ["checksum"])


def test_it_is_the_usual_crc_and_clean_weights_clear_it():
    tough = pickle.loads(pickle.dumps(summed()))
    assert describe(tough)["detectors"][0]["expects"]["0.weight"] == zlib.crc32(raw_bytes(tough, "0.weight"))
    raw_bytes(tough, "0.weight")[0] ^= 1
    tough.load_state_dict(copy.deepcopy(tough.state_dict()))
    assert heard(tough).any
    tough.load_state_dict(network().state_dict(), assign=True)
    assert not heard(tough).any
    with outlast.unsealed(tough), torch.no_grad():
        tough[0].weight *= 2
    assert not heard(tough).any


def test_it_reads_packed_layers():
    with warnings.catch_warnings(action="ignore"):
        tough = hardened(torch.ao.quantization.quantize_dynamic(network()), "checksum", WEAR, INPUTS)
        with outlast.damage(tough, outlast.Wear("bitflip", "weights", WEAR.when).sample(tough)):
            assert heard(tough).any
        assert not heard(tough).any


@pytest.mark.parametrize("methods", ["checksum+secded", "secded+checksum"])
def test_under_a_code_the_alarm_lasts_until_a_scrub(methods):
    tough = summed(methods)
    for tensor in "0.weight", "0.weight_ecc":
        assert not heard(tough).any
        raw_bytes(tough, tensor)[0] ^= 1
        assert heard(tough).any
        outlast.scrub(tough)


def test_a_model_that_writes_to_itself_is_refused():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    (model := Counting(32, 3)).register_buffer("calls", torch.zeros(()))
    with pytest.raises(outlast.InputError, match=r"writes to calls.*`layers`"):
        hardened(model, "checksum", WEAR, INPUTS)
    assert not heard(hardened(model, "checksum", WEAR, INPUTS, layers=("weight",))).any


def test_a_block_hears_the_last_pass_of_its_own_model_and_thread():
    sound, broken = summed(), summed()
    raw_bytes(broken, "0.weight")[0] ^= 1
    with outlast.alarms(sound) as alarms:
        with pytest.raises(outlast.InputError, match="has not run"):
            alarms.any  # noqa: B018
        sound(INPUTS), broken(INPUTS)
    assert alarms.rows.tolist() == [False] * 6

    cluster = outlast.Cluster([sound, broken])
    with ThreadPoolExecutor(4) as pool:
        counts = list(pool.map(lambda rows: int(heard(cluster, INPUTS[:rows]).rows.sum()), [1, 2, 3, 4] * 25))
    assert counts == [1, 2, 3, 4] * 25
    assert not cluster._forward_pre_hooks

    with outlast.alarms(cluster) as alarms:
        cluster(INPUTS)
        broken.load_state_dict(sound.state_dict())
        cluster.member_outputs(INPUTS[:2])
    assert (alarms.rows.tolist(), alarms.ever.tolist()) == ([False] * 2, [True] * 2)
