"""The user's columns: numbers stay numbers, empty columns take no role, and width has a limit."""

import csv
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fcdb
from fcdb.errors import QuerySetError, SettingsMismatchError
from fcdb.queries import load_queries


def spreadsheet(file, columns, separator=",", *, labelled=False):
    texts = [f"Item {number}" for number in range(len(next(iter(columns.values()))))]
    own = {"prompt": texts, "correct": "a", "incorrect": "b"} if labelled else {"text": texts}
    pd.DataFrame(own | columns).to_csv(file, sep=separator, index=False)
    return file


@pytest.fixture(params=["texts", "pairs"])
def read(request, tmp_path):
    def run(cells, separator=",", map=None, **others):
        labelled = request.param == "pairs"
        file = spreadsheet(tmp_path / "a.csv", {"x": cells, **others}, separator, labelled=labelled)
        rows = load_queries(file, map).queries
        return [(row.extras if labelled else row.columns)["x"] for row in rows]

    return run


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["2.50", "9.00", "100.00"], [2.5, 9, 100]),
        (["1.25E+01", "1e-3", ".5", "+4", "−2"], [12.5, 0.001, 0.5, 4, -2]),
        (["7", "NA", "", "n/a", "NaN", "#N/A", "null", "-"], [7, *[None] * 7]),
        (["1,234.5", "2,000,000", "3"], [1234.5, 2_000_000, 3]),
        (["1\u00a0234", "12"], [1234, 12]),
        (["$2.50", "$10"], [2.5, 10]),
        (["(3.50)", "2.25-", "\uff12\uff0e\uff15"], [-3.5, -2.25, 2.5]),
        (["5.", "1.e-03", "1.5E+005", "1e+100", "-nan"], [5, 0.001, 150_000, 1e100, None]),
        (["inf", "1.234"], [np.inf, 1.234]),
    ],
)
def test_numbers_are_numbers_however_they_are_spelled(read, cells, numbers):
    assert read(cells) == numbers


@pytest.mark.parametrize(
    "cells",
    [
        *(["007", "12"], ["NA", "DE"], ["None", "None"], ["1.2.3", "2"], ["$5", "€5"]),
        *(["1_000", "2"], ["12E345", "2"], ["5,", "2"]),
    ],
)
def test_codes_and_words_stay_text(read, cells):
    assert read(cells) == cells


def test_one_word_among_many_numbers_is_pointed_out(read):
    cells = [*map(str, range(12)), "about 3"]
    with pytest.warns(UserWarning, match=r"'x' is read as text.*'about 3' .line 14"):
        assert read(cells) == cells
    assert read(cells, map={"verbatim": "x"}) == cells


def test_a_decimal_comma_is_read_where_it_is_certain(read):
    assert read(["2,50", "1.234,5", "NA", "3"], ";") == [2.5, 1234.5, None, 3]
    assert read(["1.234", "12.500"], ";") == [1.234, 12.5]
    with pytest.raises(QuerySetError, match=r"'1\.234' \(line 2\)"):
        read(["1.234", "12.500"], ";", y=["0,5", "2"])


@pytest.mark.parametrize("separator", [",", "\t"])
def test_an_ambiguous_comma_gets_a_message_whose_options_work(read, separator):
    for cells in (["1,234", "5"], ["1,2", "3"], ["1,5", "2.5"]):
        with pytest.raises(QuerySetError, match=f"(?s)'x'.*'{cells[0]}' .line 2.*decimal.+comma"):
            read(cells, separator)
    assert read(["1,234", "5"], separator, {"decimal": "comma"}) == [1.234, 5]
    assert read(["1,234", "5"], separator, {"decimal": "point"}) == [1234, 5]
    assert read(["1,2", "3.10"], separator, {"verbatim": "x"}) == ["1,2", "3.10"]


@given(
    st.lists(st.decimals(-(10**7), 10**7, places=2), min_size=1, max_size=5),
    st.sampled_from(["{:.2f}", "{:,.2f}", "{:.10E}", "{:+.4f}"]),
    st.booleans(),
)
def test_any_formatted_column_is_read_back(tmp_path_factory, numbers, form, is_german):
    cells = [form.format(number) for number in numbers]
    cells = [cell.translate(str.maketrans(".,", ",.")) if is_german else cell for cell in cells]
    file = spreadsheet(tmp_path_factory.getbasetemp() / "formatted.csv", {"x": cells}, ";")
    assert [row.columns["x"] for row in load_queries(file).queries] == [*map(float, numbers)]


PRICES = ["2.50", "9.00", "NA", "100.00"]


@pytest.mark.parametrize(
    "prices", ["csv", [2.5, 9, "NA", 100], [Decimal("2.50"), Decimal(9), None, Decimal(100)]]
)
def test_sql_compares_them_as_numbers(db, llama_folder, tmp_path, prices):
    rows = spreadsheet(tmp_path / "a.csv", {"price": PRICES})
    if prices != "csv":
        rows = [{"text": "It", "price": price} for price in prices]
    exp = db.ingest(llama_folder, rows, quiet=True)
    assert exp.sql("select max(price), count(price) from queries").fetchall() == [(100, 3)]


def test_a_probe_of_prices_fits_a_quantity(db, llama_folder, tmp_path):
    file = spreadsheet(tmp_path / "a.csv", {"price": [f"{n * 1.5:.2f}" for n in range(40)]})
    exp = db.ingest(llama_folder, file, layers=1, quiet=True)
    exp.probe("price", permutations=19, quiet=True)
    assert exp.sql("select task from column_probes").fetchall() == [("regression",)]


def test_a_column_that_is_stored_as_text_grows_as_text(db, llama_folder, tmp_path):
    file = spreadsheet(tmp_path / "a.csv", {"price": PRICES})
    db.ingest(llama_folder, file, map={"verbatim": "price"}, quiet=True)
    spreadsheet(file, {"price": [*PRICES, "7.50"]})
    assert "Kept as text  price" in str(db.plan(llama_folder, file))
    exp = db.ingest(llama_folder, file, quiet=True)
    assert exp.sql("select price from queries").df()["price"].tolist() == [*PRICES, "7.50"]
    with pytest.raises(SettingsMismatchError, match="differs in 'price'"):
        db.plan(llama_folder, spreadsheet(file, {"price": ["2.51", *PRICES[1:], "7.50"]}))


def test_a_column_of_numbers_grows_by_a_gap_and_by_a_word(db, llama_folder, tmp_path):
    for more in ([], ["NA"], ["NA", "free"]):
        file = spreadsheet(tmp_path / "a.csv", {"price": PRICES + more})
        exp = db.ingest(llama_folder, file, quiet=True)
    totals = exp.sql("select sum(price_number), list(price_text)[-1] from queries").fetchall()
    assert totals == [(111.5, "free")]


def test_a_study_writes_a_number_as_the_file_does(db, llama_folder, tmp_path):
    class Priced(fcdb.Study):
        name = "priced"

        def runs(self, row):
            return {"text": fcdb.Run(f"{row['price']} or {row['price'] * 2}", row["price"])}

    file = spreadsheet(tmp_path / "a.csv", {"price": ["2.50"]})
    exp = db.ingest(llama_folder, file, study=Priced, quiet=True)
    assert "".join(exp.run("q001").text.values).endswith("2.50 or 5.0 2.50")


@pytest.mark.parametrize("empty", [None, ""])
def test_an_empty_column_does_not_take_a_role_from_a_filled_one(empty):
    row = {"question": "Ice is", "options": ["hot", "cold"], "label": "B"}
    for name in ("answer", "prompt", "choices", "statement"):
        [query] = load_queries([row | {name: empty}]).queries
        assert (query.prompt, query.right_choices) == ("Ice is", (1,))


@pytest.mark.parametrize(
    "content",
    [
        "Ada B-PER\nrows O\n. O\n\nShe O\n",
        "-DOCSTART- -X- O O\n\nAda NNP B-NP B-PER\nrows VBZ B-VP O\n. . O O\n",
        "Ada\tPROPN\r\nrows\tVERB\r\n",
        "label\ttext\n1\ta fine film\n",
    ],
)
def test_a_text_file_of_columns_is_asked_about(tmp_path, content):
    (file := tmp_path / "a.txt").write_text(content)
    with pytest.raises(QuerySetError, match=r"look like columns.*map={'text': 'text'}"):
        load_queries(file)
    assert len([*load_queries(file, {"text": "text"}).queries]) == len(
        [line for line in content.splitlines() if line]
    )


@pytest.mark.parametrize("content", ["Owls hunt .\nWe swim .\n", "Plan A\nPlan C\n", "\tif a:\n"])
def test_short_lines_of_prose_are_texts(tmp_path, content):
    (file := tmp_path / "a.txt").write_text(content)
    assert [row.columns["text"] for row in load_queries(file).queries] == content.splitlines()


def wide_csv(file, n_columns):
    rows = [[f"a_rather_long_column_name_{n}" for n in range(n_columns - 1)], range(n_columns - 1)]
    csv.writer(text := io.StringIO()).writerows([[*rows[0], "text"], [*rows[1], "It is"]])
    file.write_text(text.getvalue())
    return file


def test_a_wide_file_is_read_up_to_the_stated_limit(tmp_path):
    [record] = load_queries(wide_csv(tmp_path / "a.csv", 5000)).queries
    assert record.columns["a_rather_long_column_name_4998"] == 4998
    pair = {"prompt": "It", "correct": "a", "incorrect": "b"}
    for source in (
        wide_csv(tmp_path / "a.csv", 16_000),
        [{"text": "It"} | {f"key{n}": n for n in range(16_000)}],
        ({"text": "It", f"key{n}": n} for n in range(20_000)),
        (pair | {f"key{n}": n} for n in range(20_000)),
    ):
        with pytest.raises(QuerySetError, match="more than 5,000 columns"):
            list(load_queries(source).queries)


def test_a_sql_relation_is_a_query_set(db, stored, llama_folder):
    relation = stored.sql("select query_id, prompt as text, 1.50 as weight from queries limit 2")
    exp = db.ingest(llama_folder, relation, quiet=True)
    rows = exp.sql("select query_id, text, weight from queries").fetchall()
    assert rows == [(*row[:2], 1.5) for row in relation.fetchall()]
