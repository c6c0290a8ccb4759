import csv
import datetime
import io
import unicodedata
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import outlast
from outlast import InputError
from outlast.files.data import load_data
from outlast.files.scaling import scaled
from outlast.files.tables.numbers import as_number

SAMPLES = Path(__file__).parent / "samples"
TEXT = (SAMPLES / "sensors.csv").read_text(encoding="utf-8").replace("Depot", "Dépôt")
HEADER, *ROWS = csv.reader(io.StringIO(TEXT))
SITES, STATES = ("Dépôt", "Harbour", "North Ridge"), ("failed", "normal", "worn")
INPUTS = torch.tensor([[*map(float, row[:3]), *(float(row[3] == site) for site in SITES)] for row in ROWS])
TARGETS = torch.tensor([STATES.index(row[4]) for row in ROWS])


@pytest.fixture(params=["Arrow", "pandas"])
def read(tmp_path, monkeypatch, request):
    if request.param == "pandas":
        monkeypatch.setattr("outlast.files.tables.delimited._split_even", lambda *_: None)

    def read(content, *args, name="table.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_data(tmp_path / name, *args, **options)

    return read


def written(number=str, header=HEADER, **dialect):
    text = io.StringIO()
    rows = [[*map(number, row[:3]), *row[3:]] for row in ROWS]
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def grouped(marks):
    return lambda cell: f"{float(cell):,}".translate(str.maketrans(",.", marks))


def comma(cell):
    return cell.replace(".", ",")


VARIANTS = {
    "as it is": TEXT,
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": written(delimiter="\t").encode("utf-16"),
    "Windows-1252": TEXT.encode("cp1252"),
    "old Mac line ends": TEXT.replace("\n", "\r"),
    "mixed line ends": TEXT.replace("\n", "\r\n", 4).rstrip(),
    "pipes": written(delimiter="|"),
    "semicolons": written(delimiter=";"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "decimal comma": written(comma, delimiter=";"),
    "decimal comma, quoted": written(comma),
    "decimal comma, no header": written(comma, header=None, delimiter=";"),
    "decimal comma, commas in title and header": "Run 4, May, lab B\n"
    + written(comma, ["T, °C", "p, hPa", *HEADER[2:]], delimiter=";"),
    "thousands commas": written(grouped(",.")),
    "thousands points": written(grouped(".,"), delimiter=";"),
    "thousands spaces": written(grouped("\u202f,"), delimiter="\t"),
    "typographic minus": TEXT.replace("-", "−"),
    "exponents": written(lambda cell: f"{float(cell):E}"),
    "space before quotes": written(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "name on two lines": TEXT.replace("pressure", '"pressure\nhPa"'),
    "no header": written(header=None),
    "numbered header": written(header=range(5)),
    "title": "Sensor log,,,,\nExported,2019,,,\n,,,,\n" + TEXT,
    "separator line": "sep=,\n" + TEXT,
    "empty rows": TEXT.replace("\n", "\n\n  \n,,,,\n", 3) + ",,,,\n\n",
    "empty column": TEXT.replace("\n", ",\n"),
    "index column": pd.DataFrame(ROWS, columns=HEADER).to_csv(),
    "spaces": TEXT.replace(",", " , "),
    "letter case": TEXT.replace("Harbour", "HARBOUR", 2).replace("worn", "Worn", 1),
    "decomposed accent": TEXT.replace("Dépôt", unicodedata.normalize("NFD", "Dépôt"), 2),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_to_save_a_table_reads_the_same(read, variant):
    data = read(VARIANTS[variant])
    assert torch.equal(data.inputs, INPUTS)
    assert torch.equal(data.targets, TARGETS)
    assert data.features[3].endswith("=Dépôt")


def test_parquet_reads_the_same(tmp_path):
    (tmp_path / "table.csv").write_text(TEXT, encoding="utf-8")
    path = tmp_path / "run [1].parquet"
    pd.read_csv(tmp_path / "table.csv").to_parquet(path)
    data = load_data(path)
    assert torch.equal(data.inputs, INPUTS)
    assert torch.equal(data.targets, TARGETS)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ([0, 1, 2, 3, None, 5], "row 5, column 'x'.*empty"),
        ([[1, 2]] * 6, "neither"),
        ([datetime.date(2020, 1, 1)] * 6, "neither"),
    ],
)
def test_parquet_cells_that_cannot_be_inputs_are_refused(tmp_path, column, cause):
    pq.write_table(pa.table({"x": column, "y": [0, 1] * 3}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match=cause):
        load_data(tmp_path / "t.parquet")


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for place, row in enumerate(rows):
                sheet.write_row(place, 1, row)
    return path


@pytest.mark.parametrize("index", [["serial"], ["serial", "batch"]])
def test_the_index_of_a_parquet_file_is_no_column(tmp_path, index):
    frame = pd.read_csv(io.StringIO(TEXT)).assign(**dict.fromkeys(index, np.arange(len(ROWS)) ** 2))
    frame.set_index(index).to_parquet(tmp_path / "t.parquet")
    data = load_data(tmp_path / "t.parquet")
    assert torch.equal(data.inputs, INPUTS)
    assert torch.equal(data.targets, TARGETS)


def test_decimals_are_numbers(tmp_path):
    prices = pa.array([Decimal("1.25"), None, Decimal("-3.50"), Decimal("7.75")])
    table = pa.table({"cost": prices, "price": prices})
    pq.write_table(table, tmp_path / "t.parquet")
    for source in tmp_path / "t.parquet", table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype):
        data = load_data(source, drop_incomplete=True)
        assert data.inputs.tolist() == data.targets.tolist() == [[1.25], [-3.5], [7.75]]


def test_a_workbook_reads_the_same(tmp_path):
    rows = [["Log, May"], [], HEADER, *([*map(float, row[:3]), *row[3:]] for row in ROWS)]
    data = load_data(
        workbook(tmp_path / "log.xlsx", cover=[["Sensors"], ["of lab B"]], log=rows, other=[[1, 2]])
    )
    assert torch.equal(data.inputs, INPUTS)
    assert torch.equal(data.targets, TARGETS)
    assert "log, was read" in data.notes[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ([None, 2, "a"], "row 5, column 'x'.*empty"),
        (["1,5", "2,5", "a"], "row 5, column 'x': '1,5' is not a number"),
    ],
)
def test_workbook_cells_that_cannot_be_inputs_are_refused(tmp_path, row, cause):
    rows = [[], ["x", "y", "z"], [1.234, 1, "a"], [2.345, 5, "b"], row]
    with pytest.raises(InputError, match=cause):
        load_data(workbook(tmp_path / "log.xlsx", log=rows))


GOOD = "1.5,2,a\n2.5,3,b\n" * 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"x,y,z\n\n{GOOD},2,a\n", "row 9, column 'x': the cell is empty"),
        (f"x,y,z\n{GOOD}1,2\n", "row 8, column 'z': the cell is empty"),
        (f"x,y,z\n{GOOD}n/a,2,a\n", "row 8, column 'x': 'n/a' stands for a missing value"),
        (f"x,y,z\n{GOOD}1,2 kg,a\n", "row 8, column 'y': '2 kg' is not a number"),
        (f'x,y,z\n{GOOD}"1,5",2,a\n', "row 8, column 'x': '1,5' is not a number with a decimal point"),
        (f"x,y,z\n{GOOD}1e40,2,a\n", "row 8, column 'x'.*not a finite"),
        (f"x,y,z\n{GOOD}1,5,2,a\n", "Row 8 .* more cells"),
        (f"x,y,z\n{GOOD * 50}1,5,2,a\n", "line 302, saw 4"),
        (f'x,y,z\n1,2,"a\n{GOOD}1,2,b"\n{GOOD}', "quotation mark in row 2"),
        (f"x,y,z\nmm,s,-\n{GOOD}", "row 2, column 'x': 'mm'"),
        (f",2,a\n{GOOD}", "row 1, column '1': the cell is empty"),
        (f"about 1,2,a\n{GOOD}", "header or data"),
        (f"400,410,kind\n{GOOD}", "header or data"),
        ("x;z\n1,234;a\n2,345;b\n", "row 2 .* '1,234' has a mark"),
        ("x;z\n1.234;a\n2.345;b\n", "row 2 .* '1.234' has a mark"),
        (f"x,x,z\n{GOOD}", "two columns called 'x'"),
        ("day,x,z\n" + "".join(f"2020-01-{d},1,{d % 2}\n" for d in range(10, 30)), "too many.*--ignore"),
        ("t,z\n" + "".join(f"{1_700_000_000 + 7 * d},{d % 2}\n" for d in range(30)), "32-bit"),
        ("x,z\n1,a\n2,a\n", "only one class"),
        ("x,y,z\n", "no rows"),
        ("", "no table"),
        (",,\n,,\n", "no table"),
        ("x\n1,5\n2,5\n3,7\n", "two columns under a title or one with decimal commas"),
        (b"PK\3\4\0\0\x81\x8d", "not text"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_place(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_columns_are_named_in_any_case(read):
    data = read(TEXT, " PRESSURE", ignore=["Site", "state"])
    assert (data.task, data.features) == ("regression", ("temperature", "cycles"))
    assert torch.equal(data.targets, INPUTS[:, 1:2])
    with pytest.raises(InputError, match=r"no column 'presure'.*temperature, pressure"):
        read(TEXT, "presure")


def test_a_decimal_comma_at_the_edge_of_a_row_is_no_separator(read):
    assert read("1.234,5;b;c;d\n2.345,5;b;c;e\n").inputs[:, 0].tolist() == [1234.5, 2345.5]
    assert read("x;y\n1,5;2,5\n3,5;4,5\n").targets.tolist() == [[2.5], [4.5]]
    assert read("x,tags,y\n1,a;b,2.5\n3,a;c,4.5\n").targets.tolist() == [[2.5], [4.5]]


def test_naming_the_target_settles_a_header_of_numbers(read):
    assert read(f"400,410,kind\n{GOOD}", "kind").features == ("400", "410")


def test_whole_numbers_are_classes_unless_the_task_says_otherwise(read):
    text = "x,stars\n" + "0.5,10\n0.7,2\n" * 3
    assert read(text).classes == ("2", "10")
    assert read(text, None, "regression").targets.flatten().tolist() == [10, 2] * 3
    assert read(text, "none").targets is None


def test_labels_may_mix_numbers_and_words_but_not_gaps(read):
    text = "x,grade\n" + "0.5,1\n0.7,2\n" * 3
    assert read(text + "0.9,3+\n", None, "classification").classes == ("1", "2", "3+")
    with pytest.raises(InputError, match="missing value"):
        read(text + "0.9,n/a\n", None, "classification")


def labelled(labels):
    return "x,y\n" + "".join(f"{row % 7}.5,{label}\n" for row, label in enumerate(labels * 5))


@pytest.mark.parametrize(
    "labels",
    [["1.1", "1.10", "1.2"], ["007", "7"], ["1000", "1e3"], ["103", "10³"], [str(2**53), str(2**53 + 1)]],
)
def test_different_labels_stay_apart(read, labels):
    data = read(labelled(labels), task="classification")
    assert [data.classes[index] for index in data.targets] == labels * 5
    again = read(labelled(labels[1:]), model=scaled(nn.Linear(1, len(labels)), data))
    assert [data.classes[index] for index in again.targets] == labels[1:] * 5


def test_a_whole_number_is_one_label_with_or_without_its_point(read):
    assert read(labelled(["10", "2", "2.0"]), task="classification").classes == ("2", "10")


@pytest.mark.parametrize("marker", ["n/a", "N/A", "NA", "NaN", "null", "?", "#N/A"])
def test_a_missing_label_is_no_class(read, marker):
    text = labelled(["ok", "bad", marker])
    with pytest.raises(InputError, match=r"row 4 .*column 'y'.*missing value"):
        read(text)
    data = read(text, drop_incomplete=True)
    assert (data.classes, data.targets.tolist()) == (("bad", "ok"), [1, 0] * 5)
    assert len(read(text, "x", drop_incomplete=True)) == 10


def test_a_stray_capital_does_not_move_a_class(read):
    data = read("x,y\n1.5,Worn\n" + "2.5,worn\n3.5,fine\n" * 2, model=nn.Linear(1, 2))
    assert data.targets.tolist() == [1, 1, 0, 1, 0]


def test_single_letters_keep_their_case_and_none_is_a_name(read):
    assert read("x,z\n" + "1,a\n2,A\n3,None\n" * 2).classes == ("A", "a", "None")


def test_every_choice_is_stated(read):
    notes = " ".join(read("Title\n" + VARIANTS["letter case"]).notes)
    for part in (
        "begins in row 2",
        "column 'state', read as 3 classes",
        "spellings of Harbour",
        "3 categories",
    ):
        assert part in notes


def test_a_regression_sample():
    data = load_data(SAMPLES / "cells.tsv")
    expected = pd.read_csv(SAMPLES / "cells.tsv", sep="\t")
    assert data.features == ("voltage", "current", "charged=False", "charged=True")
    np.testing.assert_allclose(data.targets[:, 0], expected["capacity"], rtol=1e-6)
    np.testing.assert_array_equal(data.inputs[:, 3], expected["charged"])


def test_a_model_reads_a_new_file_as_it_read_its_own(read):
    model = scaled(nn.Linear(6, 3), read(TEXT))
    kept = [place for place, row in enumerate(ROWS) if row[3] != "Dépôt" and row[4] != "failed"]
    frame = pd.DataFrame(ROWS, columns=HEADER).iloc[kept, ::-1].assign(remark="seen")
    data = read(frame.to_csv(index=False).upper(), model=model)
    assert torch.equal(data.inputs, INPUTS[kept])
    assert torch.equal(data.targets, TARGETS[kept])
    assert read(frame.drop(columns="state").to_csv(index=False), model=model).targets is None
    for old, new, cause in [("Harbour", "Moon", "'Moon' is new"), ("worn", "lost", "class 'lost'")]:
        with pytest.raises(InputError, match=cause):
            read(TEXT.replace(old, new), model=model)


def test_a_users_model_takes_numbered_labels_as_its_own_indices(read):
    text = "x,y,digit\n" + "0.5,1,7\n0.7,2,3\n" * 2
    assert read(text, model=nn.Linear(2, 10)).targets.tolist() == [7, 3, 7, 3]
    with pytest.raises(InputError, match="gives 2 outputs a row, but the labels need 8"):
        read(text, model=nn.Linear(2, 2))
    with pytest.raises(InputError, match=r"cannot take these inputs, whose rows are \[2\]"):
        read(text, model=nn.Linear(3, 10))


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e15, 1e15), st.sampled_from([",.", ".,", " ,", "'."]))
def test_grouped_numbers_read_back(value, marks):
    assert as_number(grouped(marks)(value), marks[1]) == value


@pytest.mark.parametrize("cell", ["10³", "1,23.4", "1_000", "1.2.3", "nan", "0x10", "1 2"])
def test_what_only_resembles_a_number_is_none(cell):
    assert as_number(cell, ".") is None


def test_a_column_may_change_its_type_far_down(read):
    text = "count,size,grade\n" + "1,2.5,3\n2,3.5,4\n" * 300
    assert read(text + "2.5,1,3\n").inputs[-1].tolist() == [2.5, 1]
    assert read(text + "2,1,none of them\n", task="classification").classes == ("3", "4", "none of them")
    with pytest.raises(InputError, match="row 602, column 'size'"):
        read(text + "2,n/a,3\n")


@pytest.mark.parametrize("row", [2**15 - 1, 2**15, 2**15 + 1])
def test_a_long_row_is_refused_where_the_parser_starts_a_new_piece(read, row):
    line = "1," * 16 + "2\n"
    with pytest.raises(InputError, match="Cannot read"):
        read(line * row + "1," + line + line)


def test_unlabelled_readings_get_the_models_class_names(read):
    labelled = read(TEXT)
    model = scaled(nn.Linear(6, 3), labelled)
    assert read(TEXT, "none", model=model).classes == STATES


def test_a_users_model_numbers_named_classes_as_scikit_learn_does(read):
    text = "x,y,kind\n" + "0.5,1,apple\n0.7,2,Zebra\n" * 2
    data = read(text, model=nn.Linear(2, 2))
    assert (data.classes, data.targets.tolist()) == (("Zebra", "apple"), [1, 0, 1, 0])
    with pytest.raises(InputError, match="3 outputs and no names"):  # Which of them is missing?
        read(text, model=nn.Linear(2, 3))


def test_an_id_cannot_give_away_the_classes_of_a_sorted_table(read):
    text = "Id,cycle,size,kind\n" + "".join(f"{row + 1},{row},0.5,{'ab'[row // 5]}\n" for row in range(10))
    assert read(text).features == ("cycle", "size")
    assert read(text, model=nn.Linear(3, 2)).features == ("Id", "cycle", "size")


def test_an_empty_row_far_down_a_table_of_words_is_left_out(read):
    text = "size,kind\n" + "big,a\nsmall,b\n" * 200
    assert len(read(text + ",\nbig,a\n")) == 401


def written(tmp_path, rows, name="table.csv"):
    (tmp_path / name).write_text("\n".join(",".join(row) for row in rows), encoding="utf-8")
    return tmp_path / name


@pytest.fixture
def knowing():
    data = load_data(SAMPLES / "sensors.csv")
    return scaled(nn.Linear(6, 3), data), data


def test_incomplete_rows_are_left_out_only_on_request(tmp_path):
    rows = [list(row) for row in ROWS]
    rows[2][0], rows[5][1], rows[7][3], rows[9][4] = "", "n/a", "", ""
    path = written(tmp_path, [HEADER, *rows])
    with pytest.raises(InputError, match="--drop-incomplete"):
        load_data(path)
    data, kept = load_data(path, drop_incomplete=True), [i for i in range(len(ROWS)) if i not in (2, 5, 7, 9)]
    assert torch.equal(data.inputs, INPUTS[kept])
    assert torch.equal(data.targets, TARGETS[kept])
    assert "4 rows lack a value and were left out: 4, 7, 9, 11." in data.notes
    assert len(load_data(path, ignore=HEADER[:2], drop_incomplete=True)) == len(ROWS) - 2


@pytest.mark.parametrize("width", [4, 5])
def test_a_file_with_no_header_gets_the_models_categories(width, knowing, tmp_path):
    model, data = knowing
    _, *rows = csv.reader(io.StringIO((SAMPLES / "sensors.csv").read_text(encoding="utf-8")))
    some = [place for place, row in enumerate(rows) if row[3] != "Depot"]
    found = load_data(written(tmp_path, [rows[place][:width] for place in some]), model=model)
    assert torch.equal(found.inputs, data.inputs[some])
    assert found.targets is None if width == 4 else torch.equal(found.targets, data.targets[some])
    with pytest.raises(InputError, match="is new to the model"):
        load_data(written(tmp_path, [[*row[:3], "Moon"] for row in rows]), model=model)
    with pytest.raises(InputError, match="3 columns of inputs where the model takes 4"):
        load_data(written(tmp_path, [row[:3] for row in rows]), model=model)


def test_a_dataframe_reads_as_its_file_does(knowing):
    model, data = knowing
    frame = pd.read_csv(SAMPLES / "sensors.csv")
    assert torch.equal(load_data(frame).inputs, data.inputs)
    live = frame.iloc[[7], [3, 0, 2, 1]]
    assert torch.equal(load_data(live, model=model).inputs, data.inputs[7:8])
    assert outlast.Healer(model, data, task="classification")(data.inputs).shape == (len(data), 3)


def test_a_frame_with_gaps_keeps_its_numbers_and_loses_its_id():
    frame = pd.DataFrame(
        {"id": range(8), "a": [pd.NA, *[1.5, 2.5] * 3, 4], "b": [*np.linspace(0, 1, 7), pd.NA]}
    )
    data = load_data(frame, drop_incomplete=True)
    assert (data.features, data.task, len(data)) == (("a",), "regression", 6)


def test_a_frames_columns_may_be_labelled_with_numbers():
    values = np.random.default_rng(0).random((9, 4), np.float32)
    data = load_data(pd.DataFrame(values), target=2, ignore=[0])
    assert data.inputs.tolist() == values[:, [1, 3]].tolist()
    assert data.targets.tolist() == values[:, [2]].tolist()


def test_a_model_rereads_its_own_file_whose_target_comes_first(tmp_path):
    path = written(tmp_path, np.random.default_rng(0).random((9, 4)).round(3).astype(str))
    data = load_data(path, target="1")
    again = load_data(path, model=scaled(nn.Linear(3, 1), data))
    assert torch.equal(again.inputs, data.inputs)
    assert torch.equal(again.targets, data.targets)


FLOWS = pd.DataFrame(
    np.random.default_rng(0).normal(size=(300, 3)).round(2), columns=["temp", "load", "flow"]
)


def assert_reads_as(data, frame, target):
    assert data.features == tuple(frame.columns.drop(target))
    np.testing.assert_array_equal(data.inputs, frame.drop(columns=target).to_numpy(np.float32))
    np.testing.assert_array_equal(data.targets, frame[[target]].to_numpy(np.float32))


@pytest.mark.parametrize("separator", " \t,")
@pytest.mark.parametrize(
    ("rows", "quoting"),
    [
        ("{}", csv.QUOTE_NONNUMERIC),
        ("{}", csv.QUOTE_NONE),
        ("pump {}", csv.QUOTE_NONNUMERIC),
        ("{}7", csv.QUOTE_ALL),
    ],
)
def test_a_table_from_r_has_no_name_over_its_row_names(read, separator, rows, quoting):
    frame = FLOWS.rename(index=lambda row: rows.format(row + 1))
    text = frame.to_csv(sep=separator, index_label=False, quoting=quoting)
    assert_reads_as(read(text, "load", name="r.txt"), FLOWS, "load")


@pytest.mark.parametrize("comments", ["# ", "% ", ""])
@pytest.mark.parametrize("width", [2, 3])
def test_a_header_may_be_a_comment(read, comments, width):
    frame, text = FLOWS.iloc[:, :width], io.StringIO()
    np.savetxt(text, frame, header=" ".join(frame), comments=comments)
    for content in text.getvalue(), text.getvalue().replace("\n", " \n"):
        assert_reads_as(read(content, "load", name="np.txt"), frame, "load")


@pytest.mark.parametrize(
    ("header", "separator"), [("temp (C) load flow", " "), ("T, C,load,flow", ","), ("load,flow", ",")]
)
def test_a_header_that_does_not_line_up_is_refused(read, header, separator):
    with pytest.raises(InputError, match=r"header in row 1 .* has [24] cells, but the rows under it have 3"):
        read(f"{header}\n{FLOWS.to_csv(sep=separator, header=False, index=False)}", "load", name="t.txt")


def test_a_separator_at_the_end_of_the_header_or_the_rows_moves_no_name(read):
    header, rows = FLOWS.to_csv(index=False).split("\n", 1)
    for text in f"{header},\n{rows}", f"{header}\n" + rows.replace("\n", ",\n"):
        assert_reads_as(read(text, "load"), FLOWS, "load")


def with_leak(cell, row, separator=";", usual="0"):
    rows = [f"{900 + 7 * n}{separator}{usual}{separator}{'ab'[n % 2]}\n" for n in range(400)]
    rows[row] = f'950{separator}"{cell}"{separator}a\n'
    return separator.join(["rpm", "leak", "state\n"]) + "".join(rows)


@pytest.mark.parametrize("row", [0, 399])
@pytest.mark.parametrize(
    ("cell", "separator", "usual", "value"),
    [
        ("1,125", ";", "0", None),
        ("1.125", ";", "0", None),
        ("1,125", ",", "0", None),
        ("1,125", ",", "1.5", None),
        ("1.125", ";", "1,5", None),
        ("1,125", ",", "950.5", 1125),
        ("1,5", ";", "0", 1.5),
        ("1,5", "\t", "1,125", 1.5),
        ("1.5", ";", "1.125", 1.5),
        ("1.125,5", "\t", "1.125", 1125.5),
        ("1.125.000", ",", "1.125", 1125000),
    ],
)
def test_a_number_reads_the_same_in_any_row(read, row, cell, separator, usual, value):
    text = with_leak(cell, row, separator, usual)
    if value is None:
        with pytest.raises(InputError, match=rf"[Rr]ow {row + 2}\b.*{cell}.*thousands"):
            read(text)
        assert read(text, ignore="leak").features == ("rpm",)
    else:
        assert read(text).inputs[row].tolist() == [950, value]


@pytest.mark.parametrize("row", [1, 300])
def test_a_workbooks_true_numbers_do_not_show_what_a_typed_comma_means(tmp_path, row):
    rows = [list(FLOWS), *(FLOWS * 1000.5).to_numpy().tolist()]
    rows[row][1] = "1,125"
    with pytest.raises(InputError, match=f"row {row + 1}, .* '1,125' has a mark"):
        load_data(workbook(tmp_path / "log.xlsx", log=rows))
    rows[row][1] = "1,125.0"
    assert load_data(workbook(tmp_path / "log.xlsx", log=rows)).inputs[row - 1, 1] == 1125


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "shown",
    [
        "{:.0%}".format,
        lambda value: f"{100 * value:.1f}\u00a0%".replace(".", ","),
        lambda value: f"${value:,.2f} " if value >= 0 else f"(${-value:,.2f})",
        lambda value: f"{'-' * (value < 0)}£{abs(value):.2f}",
        lambda value: f"{value:.2f} €".replace(".", ","),
    ],
)
def test_a_workbooks_number_formats_read_as_its_numbers(read, shown, header):
    text = FLOWS.map(shown).to_csv(sep=";", index=False, header=header)
    frame = FLOWS if header else FLOWS.set_axis(["1", "2", "3"], axis=1)
    assert_reads_as(read(text), frame, frame.columns[-1])


def test_units_may_not_be_mixed_but_may_be_names(read):
    text = "x,dose\n" + "0.5,0\n0.7,5%\n0.9,10%\n" * 3
    assert read(text).targets[:3, 0].tolist() == pytest.approx([0, 0.05, 0.1])
    with pytest.raises(InputError, match="row 11, column 'dose': '20' is in another unit"):
        read(text + "1,20\n")
    assert read("5%,50%,95%\n" + "1.5,2.5,3.5\n" * 3).features == ("5%", "50%")
    named = load_data(pd.read_csv(io.StringIO(text)))
    assert read(text, model=scaled(nn.Linear(1, 3), named)).targets.equal(named.targets)


SUMS, MEANS = INPUTS[:, :3].double().sum(0).round(decimals=2).tolist(), INPUTS[:, :3].mean(0).tolist()
LOG = [["id", *HEADER], *([n, *map(float, row[:3]), *row[3:]] for n, row in enumerate(ROWS, 1))]


def as_csv(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "totals",
    [
        ["Total", *SUMS, "", ""],
        ["", *SUMS, "TOTAL:", "TOTAL:"],
        ["", *map(round, SUMS), "", ""],
        ["Yhteensä", *SUMS, "", ""],
        ["Average", *(round(mean, 1) for mean in MEANS), "", ""],
        ["", "", "", SUMS[2], "", ""],
    ],
)
def test_a_row_of_totals_is_left_out(read, tmp_path, totals):
    frame = pd.DataFrame([*LOG[1:], [cell or None for cell in totals]], columns=LOG[0])
    book = workbook(tmp_path / "log.xlsx", log=[*LOG, [], totals])
    for data in read(as_csv([*LOG, totals])), load_data(book), load_data(frame):
        assert torch.equal(data.inputs, INPUTS)
        assert torch.equal(data.targets, TARGETS)
        assert "sum up the rows above" in " ".join(data.notes)


def test_sums_alone_are_totals_even_where_they_do_not_stand_out(read):
    assert_reads_as(read(FLOWS.to_csv(index=False) + as_csv([FLOWS.sum().round(2)])), FLOWS, "flow")


SALES = FLOWS.abs().assign(region=np.repeat(["north", "south", "east"], 100)).iloc[:, [3, 0, 1, 2]]


@pytest.mark.parametrize("label", ["{} Total", "Total {}", "Subtotal", "TOTAL"])
@pytest.mark.parametrize("above", [False, True])
@pytest.mark.parametrize("ending", [[], [["Grand Total", *SALES.iloc[:, 1:].sum()], ["Average", 1, 1, 1]]])
def test_subtotals_are_left_out(read, label, above, ending):
    rows = [list(SALES)]
    for region, group in SALES.groupby("region", sort=False):
        subtotal = [[label.format(region), group["temp"].mean(), *group[["load", "flow"]].sum().round(1)]]
        rows += subtotal + group.to_numpy().tolist() if above else group.to_numpy().tolist() + subtotal
    assert_reads_as(read(as_csv(rows + ending), ignore="region"), FLOWS.abs(), "flow")


def test_data_is_not_taken_for_totals(read):
    rng = np.random.default_rng(0)
    tables = [rng.integers(low, 3, (rows, 2)) for low in (-2, 0) for rows in (4, 6, 9) for _ in range(20)]
    for values in *tables, 2.0 ** np.arange(24).repeat(2).reshape(-1, 2)[:12], rng.pareto(1, (50, 3)):
        assert len(load_data(pd.DataFrame(values), "none")) == len(values)


@pytest.mark.parametrize("name", ["total", "Average", "total loss", "lump sum"])
def test_a_category_may_be_named_like_a_total(read, name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(0, 3, (200, 30))).add_prefix("x").assign(one=1)
    frame["damage"] = [*rng.choice(["slight", name], 199), name]
    data = read(frame.to_csv(index=False))
    assert [data.classes[index] for index in data.targets] == frame["damage"].tolist()
    model = scaled(nn.Linear(31, 2), data)
    live = frame.iloc[-5:].assign(damage=[*["slight"] * 4, name])
    assert len(read(live.to_csv(index=False), model=model)) == 5


@pytest.mark.parametrize("rows", [18, 20])
def test_a_series_that_doubles_has_no_totals(rows):
    sizes = 2.0 ** np.arange(rows)
    assert len(load_data(pd.DataFrame({"batch": sizes, "bytes": 4096 * sizes}), "none")) == rows


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("a Total,11.5,9000\nb,11,400\n", "row 22, column 'region'.*does not add up"),
        ("Subtotal,11.5,9000\nb,11,400\n" * 2, "row 22, column 'region'.*does not add up"),
        ("All regions,14,8190\n", "row 22, column 'sales'.*sum of its column"),
    ],
)
def test_what_may_be_totals_or_data_is_refused(read, rest, cause):
    text = "region,age,sales\n" + "".join(f"a,{n},{400 + n}\n" for n in range(20))
    with pytest.raises(InputError, match=cause):
        read(text + rest)


@pytest.mark.parametrize("names", [("Free", "$5", "$10"), ("none", "5%", "10%"), ("<5%", "5%", "10%")])
def test_a_few_names_may_be_amounts(read, names):
    text = "plan,x\n" + "".join(f"{name},{n}.5\n" for n, name in enumerate(names * 4))
    assert read(text, drop_incomplete=True).inputs.sum(0).tolist() == [4, 4, 4]
    assert set(read(text, target="plan").classes) == set(names)


def test_amounts_keep_their_names_as_classes_and_their_gaps_as_numbers(read):
    text = "x,dose\n" + "0.5,5%\n0.7,10%\n" * 4
    assert set(read(text, task="classification").classes) == {"5%", "10%"}
    for stray in "n/a", "None", "tbd":
        with pytest.raises(InputError, match=f"row 10, column 'dose': '{stray}'"):
            read(text + f"0.9,{stray}\n")
