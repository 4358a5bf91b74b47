"""Keeps tuning records in SQLite, one row for each trial, written at once. docs/tuning.md gives the format."""

import json
import math
import os
import sqlite3
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import platformdirs

from tilewright.errors import Error

VERSION = 1
FORMAT = "tilewright-record"

_SCHEMA = (
    """CREATE TABLE trials (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, program TEXT NOT NULL, family TEXT NOT NULL, hardware TEXT NOT NULL,
        outcome TEXT NOT NULL, trace TEXT NOT NULL, decisions TEXT NOT NULL, features TEXT NOT NULL,
        code TEXT NOT NULL, seconds REAL, speedup REAL, confirmed REAL)""",
    "CREATE INDEX trials_by_name ON trials (name, hardware, program)",
    "CREATE TABLE programs (program TEXT PRIMARY KEY, text TEXT NOT NULL)",
    f"PRAGMA user_version = {VERSION}",
)
_STRUCTURED = ("trace", "decisions", "features")
_BUSY_SECONDS = 60


@dataclass(frozen=True)
class Record:
    """Holds one trial of a tuned program."""

    name: str
    program: str
    family: str
    hardware: str
    outcome: str
    """`measured`, `cut`, `wrong`, `crashed` or `hung`."""
    trace: Mapping[str, Any]
    """A saved trace. It is empty if the candidate was never built."""
    decisions: Mapping[str, Any]
    features: Mapping[str, float]
    code: str
    """A digest of the generated code, which tells apart the candidates."""
    seconds: float | None = None
    speedup: float | None = None
    """Over the default schedule, timed beside it."""
    confirmed: float | None = None
    """The speedup in a second, longer measurement. Only a record that has one above 1 is ever used."""
    id: str = field(default_factory=lambda: uuid.uuid4().hex)


_COLUMNS = [column.name for column in fields(Record)]


def path() -> Path:
    """Returns the file of the records."""
    home = os.environ.get("TILEWRIGHT_HOME") or platformdirs.user_data_dir("tilewright")
    return Path(os.path.expanduser(home), "records.sqlite")


@contextmanager
def _opened(writing: bool) -> Iterator[sqlite3.Connection | None]:
    """Opens a transaction, or yields None if there is nothing to read. No connection outlives it, for forks' sake."""
    file = path()
    try:
        if writing:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        elif not file.exists():
            yield None
            return
        with closing(sqlite3.connect(file, _BUSY_SECONDS, isolation_level=None)) as database:
            database.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise Error(f"the tuning records in {file} are of version {version}, which needs a newer Tilewright")
            if writing and not version:
                for statement in _SCHEMA:
                    database.execute(statement)
            yield database if version or writing else None
            database.execute("COMMIT")
    except (OSError, sqlite3.Error) as error:
        raise Error(f"cannot {'write' if writing else 'read'} the tuning records in {file}: {error}") from None


def add(records: Sequence[Record], programs: Mapping[str, str]) -> int:
    """Stores the records that are not there yet, with the texts of their programs. Returns their number."""
    rows = [[json.dumps(v) if name in _STRUCTURED else v for name, v in vars(record).items()] for record in records]
    with _opened(writing=True) as database:
        assert database
        database.executemany("INSERT OR IGNORE INTO programs VALUES (?, ?)", programs.items())
        insertion = f"INSERT OR IGNORE INTO trials ({', '.join(_COLUMNS)}) VALUES ({', '.join('?' * len(_COLUMNS))})"
        return database.executemany(insertion, rows).rowcount if rows else 0


def confirm(speedups: Mapping[str, float | None]) -> None:
    """Sets the confirmed speedups of some records, by their ids, all at once."""
    with _opened(writing=True) as database:
        assert database
        database.executemany("UPDATE trials SET confirmed = ? WHERE id = ?", [item[::-1] for item in speedups.items()])


def _select(clauses: str, *values: object) -> list[Record]:
    with _opened(writing=False) as database:
        rows = (
            database.execute(f"SELECT {', '.join(_COLUMNS)} FROM trials {clauses}", values).fetchall()
            if database
            else []
        )
    try:
        return [
            Record(*(json.loads(v) if n in _STRUCTURED else v for n, v in zip(_COLUMNS, row, strict=True)))
            for row in rows
        ]
    except ValueError as error:
        raise Error(f"a tuning record in {path()} is damaged: {error}") from None


def counts(name: str, hardware: str) -> dict[str, int]:
    """Returns the number of trials of each program with this name."""
    query = "SELECT program, count(*) FROM trials WHERE name = ? AND hardware = ? GROUP BY program"
    with _opened(writing=False) as database:
        return dict(database.execute(query, (name, hardware))) if database else {}


def of_program(name: str, hardware: str, program: str) -> list[Record]:
    """Returns all trials of a program, in the order in which they ran."""
    return _select("WHERE name = ? AND hardware = ? AND program = ? ORDER BY rowid", name, hardware, program)


def winners(name: str, hardware: str, program: str) -> list[Record]:
    """Returns the records that are confirmed to beat the default, the fastest first."""
    clauses = "WHERE name = ? AND hardware = ? AND program = ? AND confirmed > 1 ORDER BY confirmed DESC, id"
    return _select(clauses, name, hardware, program)


def winning_traces() -> list[tuple[object, ...]]:
    """Returns all that decides which schedules are used, or nothing if the records cannot be read."""
    query = "SELECT name, hardware, program, trace FROM trials WHERE confirmed > 1 ORDER BY confirmed DESC, id"
    with suppress(Error), _opened(writing=False) as database:
        return database.execute(query).fetchall() if database else []
    return []


def similar_winners(name: str, hardware: str, program: str, family: str, limit: int) -> list[Record]:
    """Returns the records that are confirmed to beat the default of the same program at other sizes, the best first."""
    clauses = "WHERE name = ? AND hardware = ? AND program != ? AND family = ? AND confirmed > 1"
    return _select(f"{clauses} ORDER BY confirmed DESC, rowid DESC LIMIT ?", name, hardware, program, family, limit)


def of_other_programs(hardware: str, program: str, limit: int) -> list[Record]:
    """Returns recent trials of the other programs on some hardware, about equally many of each."""
    recent = "SELECT rowid AS n, program FROM trials WHERE hardware = ? AND program != ? ORDER BY rowid DESC LIMIT ?"
    evenly = f"SELECT n FROM ({recent}) ORDER BY row_number() OVER (PARTITION BY program ORDER BY n), n DESC LIMIT ?"
    return _select(f"WHERE rowid IN ({evenly}) ORDER BY rowid", hardware, program, 10 * limit, limit)


def everything() -> list[Record]:
    """Returns all records, in the order in which they were stored."""
    return _select("ORDER BY rowid")


def export_records(file: str | os.PathLike[str]) -> int:
    """Writes all tuning records as JSON Lines, and returns their number."""
    records = everything()
    target = Path(file)
    with _opened(writing=False) as database:
        texts = dict(database.execute("SELECT program, text FROM programs")) if database else {}
    try:
        if target.exists() and path().exists() and target.samefile(path()):
            raise Error(f"{target} holds the records themselves. Name another file.")
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            with (unfinished := Path(folder, "records")).open("w", encoding="utf-8") as lines:
                for record in records:
                    text = {"text": texts.pop(record.program)} if record.program in texts else {}
                    print(json.dumps({"format": FORMAT, "version": VERSION, **asdict(record), **text}), file=lines)
            unfinished.replace(target)
    except OSError as error:
        raise Error(f"cannot export the tuning records to {target}: {error.strerror}") from None
    return len(records)


def import_records(file: str | os.PathLike[str]) -> int:
    """Adds the records of an exported file, all or none, and returns how many of them were new."""
    try:
        lines = Path(file).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, ValueError) as error:
        raise Error(f"cannot read {file}: {error}") from None
    records = []
    programs = {}
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            records.append(_checked(saved := json.loads(line)))
            if "text" in saved:
                programs[saved["program"]] = str(saved["text"])
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise Error(f"{file}:{number} is not a tuning record, so nothing was imported: {problem}") from None
    return add(records, programs)


def _checked(saved: Any) -> Record:
    if (saved["format"], saved["version"]) != (FORMAT, VERSION):
        raise ValueError(f"it is version {saved['version']} of {saved['format']}, not version {VERSION} of {FORMAT}")

    def is_number(value: Any) -> bool:
        return type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value)

    for name in _COLUMNS:
        value = saved[name]
        if name in ("seconds", "speedup", "confirmed"):
            fits = value is None or (is_number(value) and 0 < value < 1 << 62)
        elif name in _STRUCTURED:
            items = value.values() if isinstance(value, dict) else [None]
            fits = isinstance(value, dict) and (
                name == "trace" or all(is_number(n) or (name == "decisions" and isinstance(n, str)) for n in items)
            )
        else:
            fits = isinstance(value, str) and value.isprintable()
        if not fits:
            raise ValueError(f"its {name} is {str(value)[:60]!r}")
    return Record(*(saved[name] for name in _COLUMNS))
