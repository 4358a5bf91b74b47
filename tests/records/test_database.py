"""Tuning records: what is stored stays, and what is read is only data."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.records import database
from tilewright.records.tasks import hardware

from oracle import define, floats, same

ARGS = floats(8, 6), floats(6, 10), floats(8, 10)


def winner(*steps, confirmed=2.0, function=kernels.matmul, args=ARGS):
    task, _ = tw.jit(function)._task(args)
    trace = {
        "format": "tilewright-trace",
        "version": 1,
        "steps": [{"step": n, "args": a, "kwargs": {}} for n, *a in steps],
    }
    return database.Record(
        task.program.name,
        task.key,
        task.family,
        hardware(),
        "measured",
        trace,
        {"a.b": 1},
        {"x": 0.5},
        "0",
        1e-3,
        2,
        confirmed,
    )


def test_the_fastest_record_that_replays_is_used(tmp_path):
    stale, harmful = winner(("split", "gone", 2), confirmed=9), winner(("parallel", "k"), confirmed=8)
    hostile = winner(("partition", "i", f"open({str(tmp_path / 'ran')!r}, 'w')"), confirmed=7)
    odd = winner(("__class__",), confirmed=6), winner(("reorder", {"a": []}), confirmed=5)
    unconfirmed, good = winner(("split", "i", 4), confirmed=None), winner(("split", "j", 5))
    database.add([stale, harmful, hostile, *odd, unconfirmed, good], {})
    assert same(kernels.matmul, *ARGS).report.trace == 's.split("j", 5)'
    assert len(database.everything()) == 7
    assert not (tmp_path / "ran").exists()


def test_a_record_outlives_edits_elsewhere_in_its_file():
    source = "def pick(X, N):\n for i in range(len(N)):\n  X[N[i]] = 1"
    args = floats(4), floats(8).astype(int) * 0
    database.add([winner(("split", "i", 2), function=define(source), args=args)], {})
    assert same(define("\n\n" + source), *args).report.trace == 's.split("i", 2)'
    assert same(define(source.replace("= 1", "= 2")), *args).report.trials == 0


def test_export_and_import(tmp_path, monkeypatch):
    saved = [winner(("split", "j", 5)), replace(winner(), outcome="hung", seconds=None, speedup=None, confirmed=None)]
    database.add(saved, {saved[0].program: "text"})
    file = tmp_path / "tuned.jsonl"
    assert tw.export_records(file) == 2
    with pytest.raises(tw.Error, match="Name another file"):
        tw.export_records(database.path())
    monkeypatch.setenv("TILEWRIGHT_HOME", str(tmp_path / "other"))
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert (tw.import_records(file), tw.import_records(file)) == (2, 0)
    assert database.everything() == saved
    assert same(kernels.matmul, *ARGS).report.trace == 's.split("j", 5)'


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"speedup": "fast"}, {"confirmed": float("nan")}, {"features": {"x": []}}, {"id": None}]
)
def test_an_import_takes_all_or_nothing(change, tmp_path):
    line = {"format": "tilewright-record", "version": 1, **vars(winner())}
    (file := tmp_path / "in.jsonl").write_text(f"{json.dumps(line)}\n{json.dumps(line | change)}\n")
    with pytest.raises(tw.Error, match=r"in\.jsonl:2"):
        tw.import_records(file)
    assert database.everything() == []


@pytest.mark.parametrize("damage", ["newer", "garbage"])
def test_records_that_cannot_be_read_stop_only_tuning_and_are_kept(damage):
    database.add([winner(("split", "j", 5))], {})
    if damage == "newer":
        with closing(sqlite3.connect(database.path())) as connection:
            connection.execute("PRAGMA user_version = 99")
    else:
        database.path().write_bytes(b"garbage" * 999)
    content = database.path().read_bytes()
    assert same(kernels.matmul, *ARGS).report.trials == 0
    with pytest.raises(tw.Error, match=r"records\.sqlite"):
        tw.tune(kernels.matmul, *ARGS, trials=2)
    assert database.path().read_bytes() == content


def test_each_other_program_lends_about_equally_many_trials():
    rows = [("own", "here")] * 3 + [("few", "here")] * 2 + [("many", "here")] * 9 + [("few", "there")]
    database.add([database.Record("f", key, "", hardware, "cut", {}, {}, {}, "") for key, hardware in rows], {})
    assert [record.program for record in database.of_other_programs("here", "own", 5)] == ["few"] * 2 + ["many"] * 3
