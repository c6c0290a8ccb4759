import json
import re
import subprocess
import sys

import pytest

import outlast
from outlast.cli.app import main
from outlast.cluster.judges import JUDGES
from outlast.files.models import load_model


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["outlast", "lifetime", *words])
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


def test_help_loads_no_heavy_library():
    code = "import sys, outlast.cli.app; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_json_stands_alone_and_the_files_are_written(run, tmp_path):
    words = "iris --members 2 --hidden 8 --strategies tmr,heal --runs 3 --horizon 3200 --workers 1 --out here"
    code, out, _ = run(*words.split(), "--json")
    strategies = json.loads(out)["strategies"]
    assert code == 0
    assert strategies["heal"]["life"]["value"] > strategies["tmr"]["life"]["value"] > 0
    assert strategies["heal"]["storage_bytes"] > 0
    assert (tmp_path / "here" / "lifetime.png").exists()
    assert len(outlast.load(tmp_path / "here" / "model.safetensors").members) == 2
    assert "× tmr" in run(*words.split())[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("iris --rate -1", "rate must be at least 0"),
        ("iris --strategies best", "Unknown strategy"),
        ("iris --hidden wide", "--hidden takes whole numbers"),
        ("iris --members 0", "members must be"),
        ("iris --members 1 --match conv --workers 1", "could match"),
        ("iris --upsets 4e-7", "Give --upsets and --hours"),
        ("iris --upsets 4e-7 --hours 9 --fault stuck", "no other fault"),
        ("iris --upsets leo --hours 9", "leo-alsat1-sram"),
        ("iris --every 24", "in hours"),
        ("missing.csv", "missing.csv"),
    ],
)
def test_bad_input_is_one_line_with_no_traceback(run, words, message):
    code, out, err = run(*words.split())
    assert code != 0
    assert not out
    assert message in err.splitlines()[-1]


NETWORK = """
import torch, outlast
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        x, y = outlast.load_data("iris").pair
        means = torch.stack([x[y == kind].mean(0) for kind in range(3)])
        self.weight.data, self.bias.data = means, -means.square().sum(1) / 2
class WithState(Net):
    get_extra_state = lambda self: "calibrated"
"""


def test_a_cluster_of_the_users_model_is_exported(run, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    words = ["iris", "--runs", "2", "--horizon", "640", "--fraction", "0.5", "--workers", "1", "--strategies"]
    assert run(*words, "tmr", "--model", "net.py:Net", "--out", "three")[0] == 0
    own, cluster = load_model("net.py:Net"), load_model("net.py:Net", "three/model.safetensors")
    assert (cluster.size, type(cluster.judge)) == (3, JUDGES["median"])
    assert all(member.weight.equal(own.weight) for member in cluster.members)

    assert run(*words, "single", "--model", "net.py:Net", "--out", "one")[0] == 0
    assert not (tmp_path / "one" / "model.safetensors").exists()
    code, _, err = run(*words, "tmr", "--model", "net.py:WithState")
    assert code == 0
    assert "range(3)], judge='median')" in " ".join(err.split())


def test_a_mission_under_upsets_and_what_its_report_is_about(run, tmp_path):
    (tmp_path / "net.py").write_text(NETWORK)
    words = "iris --model net.py:Net --upsets leo-alsat1-sram --interleave 4 --hours 43800 --every 24"
    words += " --strategies reload --runs 2 --workers 1 --out here --json"
    code, out, _ = run(*words.split())
    record = json.loads(out)
    assert code == 0
    assert (record["settings"]["upsets"]["interleave"], record["settings"]["every"]) == (4, 24)
    assert record["subject"] == {
        "model": "net.py:Net: Net, which stores 60 bytes of numbers: 15 in float32",
        "data": "iris: 150 rows of 4 numbers",
    }
    page = (tmp_path / "here" / "report.html").read_text("utf-8")
    assert record["subject"]["data"] in page
    assert re.search(r"<dt>Date</dt><dd>\d{4}-\d\d-\d\d", page)
