import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer
from report.sample import NAMES, Sample
from typer.testing import CliRunner

from outlast import FIT, Exactly, InputError, Poisson, Wear
from outlast.cli.options import Failures, Match, Running, Source, command
from outlast.cli.run import Run

app = typer.Typer()
app.callback()(lambda: None)


@app.command()
@command
def sample(
    source: Source, running: Running, match: Match = None, exact: bool = False, chip: Path | None = None
):
    print("noise from the user's code")
    Run(running, *source.load(source.request()), writes=["model.bin"]).present(Sample(running.seed))


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Sample, "figures", lambda _: {})


def run(*words):
    return CliRunner().invoke(app, ["sample", *words], catch_exceptions=False)


def folders():
    return sorted(Path("outlast-results").iterdir())


def test_json_stands_alone_and_equals_the_file():
    result = run("--json")
    assert json.loads(result.stdout) == json.loads((folders()[0] / "result.json").read_text())
    assert "noise" in result.stderr


def test_names_stay_text_on_the_terminal():
    printed = run().stdout
    assert printed.index("lasts longest") < printed.index("@life")
    assert NAMES[5] in printed
    assert r"[bold]é贰\x1b[2J" in printed


def test_a_folder_for_each_set_of_settings_and_data():
    Path("data.csv").write_text("x,y\n1,a\n5,b\n")
    run("data.csv")
    run("data.csv", "--workers", "1", "--json")
    assert len(folders()) == 1
    run("data.csv", "--seed", "1")
    Path("data.csv").write_text("x,y\n2,a\n5,b\n")
    run("data.csv")
    assert len(folders()) == 3
    for faults in ("one", "two"):
        Path("chip.csv").write_text(faults)
        run("--chip", "chip.csv")
    assert len(folders()) == 5


def test_a_users_file_is_safe_from_the_commands_own():
    Path("model.bin").touch()
    with pytest.raises(InputError, match=r"model\.bin exists"):
        run("--out", ".")


def test_a_named_folder_keeps_its_first_result():
    run("--out", "here")
    run("--out", "here")
    with pytest.raises(InputError, match="other settings"):
        run("--out", "here", "--seed", "1")
    assert json.loads(Path("here/result.json").read_text())["settings"]["seed"] == 0


def test_a_folder_in_use_is_refused(monkeypatch):
    present = Run.present

    def meet_another_command(self, result):
        monkeypatch.setattr(Run, "present", present)
        with pytest.raises(InputError, match="Another command is writing to here"):
            run("--out", "here", "--seed", "1")
        present(self, result)

    monkeypatch.setattr(Run, "present", meet_another_command)
    run("--out", "here")
    assert json.loads(Path("here/result.json").read_text())["settings"]["seed"] == 0


def test_the_recorded_command_repeats_the_run():
    first = json.loads(run("--match", "a b*", "--match", "c", "--exact", "--workers", "2", "--json").stdout)
    assert first["command"] == "outlast sample digits --seed 0 --match 'a b*' --match c --exact"
    assert json.loads(run(*shlex.split(first["command"])[2:], "--json").stdout) == first


def test_the_wear_options():
    assert Failures().wear() == Wear("dead")
    assert Failures("stuck", on="links, biases", match=["a"], exclude=["b"], fraction=0.5).wear() == Wear(
        "stuck", ["links", "biases"], Exactly(fraction=0.5), match="a", exclude="b"
    )
    assert Failures(rate=1e-6).wear().when == Poisson(1e-6, per_component=True)
    assert Failures(fit=10, hours=5).wear().when == FIT(10, 5)


@pytest.mark.parametrize("options", [{"fraction": 0.1, "rate": 0.1}, {"fit": 1}, {"hours": 1}, {"rate": -1}])
def test_wear_options_that_do_not_go_together(options):
    with pytest.raises(InputError):
        Failures(**options).wear()


def test_weights_need_a_model():
    with pytest.raises(InputError, match="--weights needs --model"):
        run("--weights", "w.pt")


def test_the_options_import_nothing_heavy():
    code = "import sys, outlast.cli.run; print({'torch', 'numpy', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_file_that_the_users_code_leaves_open_is_flushed_at_exit():
    Path("net.py").write_text("log = open('log.txt', 'w')\ndef build(): log.write('built')")
    code = "from outlast.cli.app import main; main()"
    subprocess.run([sys.executable, "-c", code, "assess", "--model", "net.py:build"], capture_output=True)
    assert Path("log.txt").read_text() == "built"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_data_and_model_go_to_the_gpu():
    Path("net.py").write_text("import torch\nmodel = torch.nn.Linear(4, 3)")
    data, model = Source("iris", model="net.py:model", device="cuda").load()
    assert data.inputs.is_cuda
    assert data.targets.is_cuda
    assert model.weight.is_cuda
