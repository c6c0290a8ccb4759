import csv
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from outlast import Backprop, Exactly, Fault, InputError, Schedule, Wear, damage, train
from outlast.faults.kinds import KINDS, PRESETS


@pytest.mark.parametrize("fault", PRESETS)
def test_a_saved_schedule_comes_back_exactly(fault, tmp_path):
    schedule = Wear(fault, ("links", "nodes"), Exactly(20)).sample(nn.Linear(5, 20), horizon=7)
    schedule.save(tmp_path / "failures.csv")
    assert Schedule.load(tmp_path / "failures.csv") == schedule


def test_every_kind_of_fault_has_a_preset_for_the_contract_tests():
    built_in = {name for name, kind in KINDS.items() if kind.__module__.startswith("outlast.")}
    frames = [Wear(fault, when=Exactly(20)).sample(nn.Linear(5, 20)).to_frame() for fault in PRESETS]
    assert set(pd.concat(frames).fault) == built_in - {"stuck"}


@pytest.mark.parametrize("version", [1, 2])
def test_older_formats_open(tmp_path, version):
    (tmp_path / "old.csv").write_text(
        f"# outlast schedule, format {version}\ntime,tensor,index,fault,bit,value,timescale,site\n"
        "1.5,weight,3,stuck,,-0.25,,weight\n2.0,weight,0,bitflip,31,,,weight\n"
    )
    model = nn.Linear(2, 2)
    nn.init.ones_(model.weight)
    with damage(model, Schedule.load(tmp_path / "old.csv")) as damaged:
        damaged.advance(2)
        assert model.weight.tolist() == [[-1, 1], [1, -0.25]]


@pytest.mark.parametrize(
    ("first", "message"), [("# outlast schedule, format 4", "format 4"), ("a,b", "not a saved")]
)
def test_other_files_are_refused(tmp_path, first, message):
    (tmp_path / "other.csv").write_text(f"{first}\n")
    with pytest.raises(InputError, match=message):
        Schedule.load(tmp_path / "other.csv")


@pytest.fixture
def saved_map(tmp_path):
    Schedule.from_map({"weight": np.eye(2, 3), "bias": [0, 1]}).save(tmp_path / "map.csv")
    return tmp_path / "map.csv"


def test_a_schedule_with_any_bit_flipped_or_its_end_lost_is_refused_or_unchanged(saved_map):
    content, wanted, loaded = saved_map.read_bytes(), Schedule.load(saved_map), []
    for place, byte in enumerate(content):
        for damaged in content[:place], content[:place] + bytes([byte ^ 1]) + content[place + 1 :]:
            saved_map.write_bytes(damaged)
            with suppress(InputError):
                loaded.append(Schedule.load(saved_map))
    assert all(each == wanted for each in loaded)


def test_a_schedule_edited_in_a_spreadsheet_loads_once_its_checksum_is_deleted(saved_map):
    def export(rows):
        with saved_map.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows(row + [""] * (8 - len(row)) for row in rows)

    rows = list(csv.reader(saved_map.read_text().splitlines()))
    rows[-1][2] = "0"
    export(rows)
    with pytest.raises(InputError, match="delete its second line"):
        Schedule.load(saved_map)
    export(rows[:1] + rows[2:])
    schedule = Schedule.load(saved_map)
    assert schedule.to_frame()["index"].tolist() == [0, 4, 0]
    assert schedule.shapes == (("weight", (2, 3)), ("bias", (2,)))


def test_other_line_endings_are_no_damage(saved_map):
    wanted = Schedule.load(saved_map)
    saved_map.write_bytes(saved_map.read_bytes().replace(b"\n", b"\r\n"))
    assert Schedule.load(saved_map) == wanted


def test_a_table_may_be_typed_loosely():
    loose = pd.DataFrame({"Tensor": ["w"], " INDEX": ["3"], "Fault": [" BitFlip "], "Bit": [30.0]})
    tidy = pd.DataFrame({"time": [0], "tensor": ["w"], "index": [3], "fault": ["bitflip"], "bit": [30]})
    assert Schedule.from_frame(loose) == Schedule.from_frame(tidy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fault": "stuck-at-1"}, "Unknown fault 'stuck-at-1'"),
        ({"fault": "bitflip"}, "needs a column 'bit'"),
        ({"fault": "weakened", "value": 2}, "value = 2"),
        ({"index": -1}, "index = -1"),
        ({"index": 1.5}, "whole number"),
        ({"time": None}, "time = None"),
    ],
)
def test_a_bad_row_is_named(change, message):
    with pytest.raises(InputError, match=message):
        Schedule.from_frame(pd.DataFrame([{"tensor": "w", "index": 0, "fault": "dead"} | change]))


def test_a_measured_map_and_a_sampled_schedule_add_up():
    model, mask = nn.Linear(3, 2), torch.tensor([[0, 1, 0], [1, 0, 0]]).bool()
    schedule = Wear("dead", "biases", Exactly(2)).sample(model) + Schedule.from_map({"weight": mask})
    with damage(model, schedule):
        assert torch.equal(model.weight == 0, mask)
        assert not model.bias.any()


@pytest.mark.parametrize("shape", [(6, 16), (8, 6), (95,)])
def test_a_mask_of_the_wrong_shape_is_refused(shape):
    model = torch.nn.Sequential(torch.nn.Linear(6, 16))
    fitting, wrong = (Schedule.from_map({"0.weight": np.ones(each, bool)}) for each in ((16, 6), shape))
    with damage(model, fitting + Schedule.from_map({"0.weight": np.ones(96, bool)})):
        assert not model[0].weight.any()
    with pytest.raises(InputError, match="The mask for"), damage(model, (fitting + wrong)[1:]):
        pass
    with pytest.raises(InputError, match="The mask for"):
        train(model, (torch.ones(2, 6), torch.ones(2, 16)), wrong, batch_size=1, rule=Backprop())


def test_a_saved_map_still_knows_its_masks_shapes(tmp_path):
    Schedule.from_map({"weight": np.eye(6, 16)}).save(tmp_path / "map.csv")
    schedule, fitting, transposed = Schedule.load(tmp_path / "map.csv"), nn.Linear(16, 6), nn.Linear(6, 16)
    with damage(fitting, schedule):
        assert torch.equal(fitting.weight == 0, torch.eye(6, 16).bool())
    with pytest.raises(InputError, match="The mask for"), damage(transposed, schedule):
        pass


@pytest.mark.parametrize("name", ["Reversed", "a-name-that-is-too-long", "é"])
def test_a_fault_whose_name_could_not_be_saved_is_refused(name):
    with pytest.raises(InputError, match="A fault's name"):
        type("Custom", (Fault,), {"name": name})


def numbered(*injections):
    rows = {"injection": injections, "tensor": "weight", "index": range(len(injections)), "fault": "dead"}
    return Schedule.from_frame(pd.DataFrame(rows))


def test_injections_are_kept_by_files_and_slices(tmp_path):
    schedule = numbered(7, 7, None, 3, 3)
    schedule.save(tmp_path / "bursts.csv")
    assert Schedule.load(tmp_path / "bursts.csv").to_frame()["injection"].tolist() == [7, 7, pd.NA, 3, 3]
    assert schedule[[4, 0]].to_frame()["injection"].tolist() == [3, 7]
    assert schedule[:2] + schedule[2:] == schedule


def test_joined_schedules_keep_their_injections_apart():
    joined = Schedule.join([numbered(0, 0, 1), numbered(1, None, 1, 2), numbered(3)])
    assert joined.to_frame()["injection"].tolist() == [0, 0, 1, 2, pd.NA, 2, 3, 4]


@pytest.mark.parametrize("injection", [-1, 0.5, "first"])
def test_an_injection_is_a_whole_number(injection):
    with pytest.raises(InputError, match=f"injection = {injection}"):
        numbered(injection)


def test_a_published_fault_list_strikes_the_places_that_it_names(tmp_path):
    (tmp_path / "faults.csv").write_text(
        'Injection,Layer,TensorIndex,Bit,critical\n0,0,"(3, 0, 2, 1)",31,1\n1,1,"(1, 4)",31,0\n'
    )
    model = nn.Sequential(nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), nn.Linear(5, 2))
    expected = [layer.weight.detach().clone() for layer in model]
    expected[0][3, 0, 2, 1] *= -1
    expected[1][1, 4] *= -1
    schedule = Schedule.load(tmp_path / "faults.csv")
    schedule.save(tmp_path / "saved.csv")
    assert Schedule.load(tmp_path / "saved.csv") == schedule
    assert Schedule.from_frame(pd.read_csv(tmp_path / "faults.csv")) == schedule
    assert schedule.to_frame()["index"].tolist() == [(3, 0, 2, 1), (1, 4)]
    with damage(model, schedule):
        assert all(torch.equal(layer.weight, own) for layer, own in zip(model, expected, strict=True))


def test_tuples_and_flat_indices_share_a_table():
    layer = nn.Linear(3, 2)
    rows = {"tensor": ["weight"] * 3 + ["bias"], "index": [(1, 2), 1, [1, 0], "(1,)"], "fault": "dead"}
    with damage(layer, Schedule.from_frame(pd.DataFrame(rows))):
        assert (layer.weight == 0).tolist() == [[False, True, False], [True, False, True]]
        assert (layer.bias == 0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": "(0, 3)"}, r"outside weight, of shape \(2, 3\)"),
        ({"index": "(0, 0, 0)"}, "outside weight"),
        ({"index": "(0, -1)"}, "whole number"),
        ({"index": f"(0, {2**40})"}, "too large"),
        ({"index": "(0, 0)", "tensor": "kernel"}, "none named 'kernel'"),
        ({"index": "(0,)", "site": "node"}, "give a flat index"),
    ],
)
def test_a_bad_tuple_is_named(change, message):
    frame = pd.DataFrame([{"tensor": "weight", "fault": "dead"} | change])
    with pytest.raises(InputError, match=message), damage(nn.Linear(3, 2), Schedule.from_frame(frame)):
        pass
