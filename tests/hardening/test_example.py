import runpy
from pathlib import Path


def test_the_tutorial_does_what_it_says(capsys):
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "harden_digits.py"))
    results = [names[name] for name in ("coded", "trained", "fitted")]
    assert [result.methods[0].name for result in results] == ["spare-bits", "resample", "compensate"]
    assert all(result.after.damaged.low > result.before.damaged.high for result in results)
    assert capsys.readouterr().out.endswith("Same answers: True\nWords repaired: 1\n")
