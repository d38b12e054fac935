import csv
import io
import os
import subprocess
import sys
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose

import statmech_jax as sm
from statmech_jax.cli import main
from statmech_jax.cli.values import parse_values

MINE = "from tests.studies.models import *\n\ndef plain(x, k):\n    return k * x**2\n"
NAMED = """
import statmech_jax as sm

NAMES = ["=1+1", "+x", "-x", "@SUM(1)", " =1", "a;=1", "a\\n=1", "1-x"]

@sm.model(x=sm.Min(), options=sm.Options(starts=1))
def named(x, β):
    "x = β, where ⟨x⟩ ≥ 0."
    return x**2 / 2 - β * x, dict.fromkeys(NAMES, -x)
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("mine.py").write_text(MINE)
    Path("broken.py").write_text("\nundefined\n")

    def command(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return command


def rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e12", 1e12),
        ("-3/4", -0.75),
        ("1,2,inf", [1, 2, np.inf]),
        ("0:1:3", [0, 0.5, 1]),
        ("1e3:1:4:log", [1000, 100, 10, 1]),
        ("0:1:2,5", [0, 1, 5]),
    ],
)
def test_numbers_lists_and_ranges(text, expected):
    assert_allclose(parse_values("T", text), np.array(expected, float), strict=True)


def test_the_terminal_gets_a_table(run):
    status, out, err = run("solve mine.py:spring k=1,4 --show x,d_x_d_k h=2 --gradients x")
    table = [line.split()[:4] for line in out.splitlines()]
    assert (status, err) == (0, "")
    assert table == [
        ["k", "x", "d_x_d_k", "status"],
        ["1", "2", "-2", "OK"],
        ["4", "0.5", "-0.125", "OK"],
    ]


def test_a_built_in_model_goes_to_csv_with_every_digit(run):
    run("solve scm.aggregated alpha=0.5:20:200 N=1e12 K=1e6 M=1e6 --out curve.csv")
    expected = sm.solve(sm.scm.aggregated(), alpha=np.linspace(0.5, 20, 200), N=1e12, K=1e6, M=1e6)
    assert_allclose([float(r["eps_g"]) for r in rows("curve.csv")], expected["eps_g"], rtol=1e-13)


def test_each_row_of_a_long_table_holds_its_own_controls(run):
    run("solve mine.py:spring h=1:2:3 k=1:9:3000 -o a.csv")
    h, k, x = np.array([[float(row[n]) for n in "hkx"] for row in rows("a.csv")]).T
    assert len({*zip(h, k, strict=True)}) == 9000
    assert_allclose(x, h / k)


def test_arrays_get_a_column_for_each_entry(run):
    run("solve mine.py:pair h=3,4 k=1 -o a.csv")
    assert_allclose([float(rows("a.csv")[0][n]) for n in ("h[0]", "x[0]", "x[1]")], [3, 3, 2])


def test_no_name_is_a_formula_to_a_spreadsheet(run):
    Path("named.py").write_text(NAMED, encoding="utf-8")
    run("solve named.py:named β=2 -o a.csv")
    with open("a.csv", newline="", encoding="utf-8") as file:
        header, row = csv.reader(file)
    expected = ["'=1+1", "'+x", "'-x", "'@SUM(1)", "' =1", "a;'=1", "a\n'=1", "1-x"]
    assert header[2:10] == expected
    assert_allclose([float(cell) for cell in row[2:10]], -2)


@pytest.mark.parametrize(
    ("line", "encoding", "expected"),
    [
        ("solve named.py:named β=2 --show x", "cp1252", r"\u03b2"),
        ("solve named.py:named β=2 --out β.csv", "ascii", r"\u03b2.csv"),
        ("models named.py:named", "cp437", "\\u27e8x\\u27e9 ≥ 0"),
        ("models scm.aggregated", "cp1252", "eps_g"),
        ("models named.py:named", "utf-8", "x = β"),
    ],
)
def test_output_is_printed_in_any_encoding(run, line, encoding, expected):
    Path("named.py").write_text(NAMED, encoding="utf-8")
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding)) as stream:
        assert run(line)[0] == 0
    assert expected in stream.buffer.getvalue().decode(encoding)


def test_a_tilde_in_out_is_the_home_directory(run, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    run("solve mine.py:spring k=2 --out=~/a.csv")
    assert float(rows("a.csv")[0]["x"]) == 0.5


def test_a_store_is_written_and_resumed(run):
    assert [run("solve mine.py:spring k=1,2 -o a.zarr")[0] for _ in range(2)] == [0, 0]
    assert_allclose(xarray.open_zarr("a.zarr")["x"], [1, 0.5])


@pytest.mark.parametrize(
    ("grid", "name", "start"),
    [
        ("k=1:9:9", "a.svg", b"<?xml"),
        ("k=1:99:9:log h=1,2", "a.pdf", b"%PDF"),
        ("k=1:9:9 h=1:2:12", "a.PNG", b"\x89PNG"),
    ],
)
def test_the_extension_chooses_the_picture(run, grid, name, start):
    assert run(f"solve mine.py:spring {grid} --show x --out {name}")[0] == 0
    assert Path(name).read_bytes().startswith(start)


def test_a_file_is_overwritten_only_on_request(run):
    Path("a.csv").write_text("mine")
    assert run("solve mine.py:spring k=2 --out a.csv")[0] == 1
    assert run("solve mine.py:spring k=-2 --out a.csv --overwrite")[0] == 1
    assert Path("a.csv").read_text() == "mine"
    assert run("solve mine.py:spring k=2 --out a.csv --overwrite")[0] == 0
    assert float(rows("a.csv")[0]["x"]) == 0.5


def test_failed_points_are_marked_and_get_one_line(run):
    with warnings.catch_warnings(action="default"):
        status, out, err = run("solve mine.py:pair h=1,1 k=-1,1")
    assert status == 0 and "UNBOUNDED" in out
    assert err.startswith("statmech-jax: warning:") and err.count("\n") == 1


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required"),
        ("solve scm.agregated", "Did you mean 'scm.aggregated'"),
        ("solve scm.aggregated alpha=1 N=10 K=2 M=20", "M = 20 is outside its range"),
        ("solve scm.aggregated activation=rleu", "relu"),
        ("solve perceptrons.capacity c1=0.1", "needs the setting K"),
        ("solve mine.py:spring K=1", "Did you mean 'k'"),
        ("solve mine.py:spring", "missing the control 'k'"),
        ("solve mine.py:spring k=1 k=2", "twice"),
        ("solve mine.py:spring k = 1", "NAME=VALUE"),
        ("solve mine.py:spring k=one", "not a number"),
        ("solve mine.py:spring k=1,000", "comma"),
        ("solve mine.py:spring k=1:2", "START:STOP:COUNT"),
        ("solve mine.py:spring k=1:2:0.1", "counts the points"),
        ("solve mine.py:spring k=0:2:5:log", "zero"),
        ("solve mine.py:spring k=1:2:1e15", "memory"),
        ("solve mine.py:spring k=1 --starts 0", "starts = 0"),
        ("solve mine.py:spring k=1 --outt a.csv", "--outt"),
        ("solve mine.py:spring k=1 --show y", "no result 'y'"),
        ("solve mine.py:spring k=1 --out a.xlsx", ".csv"),
        ("solve mine.py:spring k=1 --out a.png", "vary"),
        ("solve mine.py:spring k=1 --out no/a.csv", "no directory"),
        ("solve mine.py:spring k=1 --out s3://bucket/run.zarr", "--out = 's3://bucket/run.zarr'"),
        ("solve mine.py:spring k=1 --out gs://bucket/a.csv", "not a URL"),
        ("reproduce --out s3://bucket/figures", "not a URL"),
        ("solve mine.py:sprng k=1", "Did you mean 'spring'"),
        ("solve mine.py:plain k=1", "@sm.model"),
        ("solve mine.py k=1", "Name the model"),
        ("solve absent.py:spring k=1", "no file"),
        ("solve broken.py:spring k=1", "line 2: NameError"),
        ("reproduce figure-99", "no figure or table"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_file(run, line, message):
    status, out, err = run(line)
    assert status != 0 and out == ""
    assert message in err and err.count("\n") == 1
    assert sorted(os.listdir()) == ["broken.py", "mine.py"]


def test_models_lists_each_family_with_its_controls(run):
    lines = {line.split()[0]: line.split()[1:] for line in run("models")[1].splitlines() if line}
    assert lines["scm.aggregated"] == ["activation=relu", "alpha", "N", "K", "M"]
    assert {"perceptrons.capacity", "classics.sk"} <= set(lines)


def test_models_describes_one_model(run):
    out = run("models mine.py:spring")[1]
    assert "[0.01, inf]" in out and "results: x, energy, free_energy" in out


def test_the_command_keeps_no_cache_that_could_grow_or_be_damaged(tmp_path):
    environment = {k: v for k, v in os.environ.items() if "CACHE" not in k}
    command = [
        sys.executable,
        "-m",
        "statmech_jax",
        "solve",
        "tests/studies/models.py:spring",
        "k=4",
    ]
    process = subprocess.run(
        command,
        env=environment | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert "0.25" in process.stdout
    assert not list(tmp_path.iterdir())
