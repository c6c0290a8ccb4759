import csv
import hashlib
import json
from pathlib import Path

import matplotlib as mpl
import pytest
from report.sample import NAMES, Sample

from outlast import InputError
from outlast.report.result import load_result
from outlast.report.style import as_png, plots


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    Sample().save(folder)
    return folder


def test_every_file_is_written(folder):
    names = {"result.json", "summary.csv", "runs.csv", "lives.png", "report.html"}
    assert {path.name for path in folder.iterdir()} == names


def test_the_json_is_strict_and_versioned(folder):
    record = json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)
    assert record["life"] == {"value": 1, "low": None, "high": None}
    assert (record["format_version"], record["settings"]["match"]) == (1, NAMES)


def test_the_checksum_is_the_one_that_the_docs_give(folder):
    record = json.loads((folder / "result.json").read_text())
    assert load_result(folder) == record
    stated = record.pop("checksum")
    assert stated == hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()


@pytest.mark.parametrize(("old", "new"), [('"value": 1', '"value": 3'), ("}", "")])
def test_a_damaged_result_is_refused(folder, tmp_path, old, new):
    (tmp_path / "result.json").write_text((folder / "result.json").read_text().replace(old, new))
    with pytest.raises(InputError, match="is damaged"):
        load_result(tmp_path)


def test_a_result_from_before_checksums_opens():
    path = Path(__file__).parents[1] / "stored" / "format-1" / "result.json"
    assert load_result(path) == json.loads(path.read_bytes())


def test_a_spreadsheet_sees_no_formula_and_numbers_stay_numbers(folder):
    header, *rows = csv.reader((folder / "summary.csv").read_text(encoding="utf-8").splitlines())
    assert header == ["layer", "'@life"]
    assert rows[0] == [NAMES[0], "-1.5"]
    assert rows[2][0] == "'=1+1"
    assert (folder / "runs.csv").read_text(encoding="utf-8").splitlines()[:2] == ["run,name", "0,'=1+1"]


def test_only_the_same_answer_may_be_saved_over(folder, tmp_path):
    before = (folder / "result.json").read_bytes()
    Sample().save(folder)
    with pytest.raises(InputError, match="other settings"):
        Sample(seed=1).save(folder)
    assert (folder / "result.json").read_bytes() == before

    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        Sample().save(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_names_stay_text_in_plots_and_log_axes_have_plain_labels():
    figure = Sample().figures()["lives"]
    as_png(figure)
    (axes,) = figure.axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == NAMES[:5]
    assert "0.0001" in [label.get_text() for label in axes.get_xticklabels()]
    assert not any("$" in label.get_text() for label in axes.get_yticklabels(which="both"))
    assert mpl.rcParams["text.parse_math"], "the style leaked into the user's own plots"


def test_names_stay_text_as_ticks():
    figure, axes = plots()
    axes.barh(NAMES[:4], range(4))
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_notebook_shows_the_conclusion_table_and_plots():
    html = Sample()._repr_html_()
    assert "<script>" not in html
    assert html.index("lasts longest") < html.index("<table>") < html.index("data:image/png")
