"""Random text that Python's `csv` module or pandas has written is read back unchanged."""

import csv
import itertools
import random

import pytest

from tests.data.support import ask_peers, needs_peers
from tpuframe.data import DataConfig, read_records
from tpuframe.errors import DataError

PIECES = [*"ab ,;|:\t\"'\\#\n\ré€", "\r\n", '""', ", ", "::", "  ", "NA", "007", "input"]
UNICODE_PIECES = ["\u2028", "\x85", "\x1f", "\x0c", "中", "😀"]
DIALECTS = list(
    itertools.product(
        ",;\t|",
        [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC],
        ["\n", "\r\n", "\r"],
        ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"],
    )
)
HEADERS = [["input"], ["input", "target"], ["target", "notes, more", "input"]]


def random_tables(folder, rounds):
    for number, (delimiter, quoting, end, encoding) in enumerate(DIALECTS * rounds):
        rng = random.Random(number)
        pieces = rng.sample(PIECES + UNICODE_PIECES * (encoding != "cp1252"), rng.randint(2, 12))
        if quoting == csv.QUOTE_MINIMAL:
            # Older versions of `csv` leave a line break bare unless it is in their line terminator.
            pieces = [x for x in pieces if set(x) & set("\r\n") <= set(end)] or ["a"]
        names = rng.choice(HEADERS)
        rows = [
            ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in names]
            for _ in range(rng.randint(1, 6))
        ]
        # A line of nothing but white space is a blank line, and the header may repeat.
        rows = [row for row in rows if ("".join(row).strip() or row == [""]) and row != names]
        suffix = "tsv" if delimiter == "\t" else "csv"
        options = {"sep": delimiter, "quoting": quoting, "lineterminator": end}
        yield {
            "path": str(folder / f"{number}.{suffix}"),
            "names": names,
            "rows": [["first"] * len(names), *rows],
            "options": options | {"encoding": encoding, "index": rng.random() < 0.3},
        }


def assert_read_back(tables):
    asked = []
    for table in tables:
        names = table["names"]
        try:
            records = list(read_records(table["path"], names))
        except DataError as error:
            # Some files have two readings, and some bytes tell no encoding.
            sep, _, _, encoding, _ = table["options"].values()
            config = DataConfig(quoted=True, encoding=encoding, delimiter=sep)
            records = list(read_records(table["path"], names, config))
            asked.append(str(error))
        assert [list(record.values()) for record in records] == table["rows"], table
    assert [x for x in asked if "Say which with data." not in x and "encoding" not in x] == []
    assert len(asked) <= len(tables) // 50


@pytest.mark.parametrize("rounds", [2, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_what_the_csv_module_wrote(tmp_path, rounds):
    tables = list(random_tables(tmp_path, rounds))
    for table in tables:
        sep, quoting, end, encoding, _ = table["options"].values()
        with open(table["path"], "w", encoding=encoding, newline="") as file:
            writer = csv.writer(file, delimiter=sep, quoting=quoting, lineterminator=end)
            writer.writerows([table["names"], *table["rows"]])
    assert_read_back(tables)


@needs_peers
@pytest.mark.slow
def test_what_pandas_wrote(tmp_path):
    tables = list(random_tables(tmp_path, 3))
    ask_peers("write_tables", tables, tmp_path)
    assert_read_back(tables)


@pytest.mark.parametrize("delimiter", ["::", " ||| ", "<SEP>", "\t\t"])
def test_a_delimiter_of_several_characters(tmp_path, delimiter):
    rows = [["input", "target"], ["a:b, c", '"d|e"'], [f'"f{delimiter}g"', ""]]
    for name in ("a.csv", "a.dat"):
        (tmp_path / name).write_text("".join(delimiter.join(row) + "\n" for row in rows))
        config = DataConfig(delimiter=delimiter)
        records = read_records(tmp_path / name, rows[0], config)
        assert [list(x.values()) for x in records] == [["a:b, c", "d|e"], [f"f{delimiter}g", ""]]


def test_a_late_line_that_looks_like_a_header_drops_no_row_of_one_column(tmp_path):
    texts = ["first", "input; or output", "yes; no"]
    (tmp_path / "a.csv").write_text("\n".join(["input", *texts]))
    with pytest.raises(DataError, match="line 1: .*header on line 3.*data.delimiter"):
        list(read_records(tmp_path / "a.csv", ["input"]))
    for delimiter, expected in ((",", texts), (";", ["yes"])):
        records = read_records(tmp_path / "a.csv", ["input"], DataConfig(delimiter=delimiter))
        assert [record["input"] for record in records] == expected


def test_movielens_needs_only_the_names_of_its_columns(tmp_path):
    fields, columns = ["user", "item", "time"], ["user", "item", "rating", "time"]
    for name, delimiter in (("ratings.dat", "::"), ("u.data", "\t")):
        (tmp_path / name).write_text(delimiter.join(["1", "30", "4", "978300703"]))
        (record,) = read_records(tmp_path / name, fields, DataConfig(columns=columns))
        assert record == {"user": "1", "item": "30", "time": "978300703"}
    with pytest.raises(DataError, match=r"name all 4 of its columns with data.columns=\[...\]"):
        list(read_records(tmp_path / "u.data", fields, DataConfig(format="tsv")))
