"""`Rows`, and `holdout=` as a share."""

import datetime
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_gpt import Rows, Score, Tolerance, cli, load, tune
from pytest_gpt.data.row_calls import RowCalls
from pytest_gpt.data.rows import RowReader
from pytest_gpt.guard import modes

from fake import sample
from support import batch

TABLE = [{"id": 100 + number, "value": number + 1.5, "label": number % 2} for number in range(40)]


def encode(rows):
    return {"x": np.array(rows["value"], float)[:, None]}


def accuracy(truth, predicted):
    return np.mean(np.equal(truth, predicted))


def parity(outputs, sample):
    assert len(sample["id"]) == len(outputs["y"])
    return (outputs["y"][:, 0] - 1.5).round() % 2


def with_cell(number, **cells):
    return [row | cells if at == number else row for at, row in enumerate(TABLE)]


def test_the_pin_knows_rows_and_not_batches(lab):
    squared = Tolerance("l1", 1, on=lambda outputs, inputs: outputs["y"] ** 2)
    lab.pinned(data=Rows(TABLE, encode), holdout=0.3, tolerance=squared)
    assert (lab.pin.matched.shapes["x"].min, lab.pin.matched.shapes["x"].max) == ([1, 1], [8, 1])
    assert lab.pin.matched.data.count + lab.pin.matched.holdout.count == 40
    renumbered = [row | {"id": 0} for row in random.Random(0).sample(TABLE, 40)]
    lab.declare(data=Rows([*renumbered, {"id": None, "value": float("nan"), "label": " "}], encode))
    lab.run().passes()

    more = [*({"value": value + 0.25} for value in range(30)), *TABLE]
    lab.declare(data=Rows(more, encode))
    lab.run().fails("stale", "rows) changed")
    lab.run(modes.UPDATE).passes("1 pin written")
    lab.run().passes()
    lab.declare(data=Rows(more[1:], encode))
    lab.run().fails("weaker", "1 pinned row changed or left", "--trt-update --trt-replay --trt-accept-only=weaker")


def test_new_rows_hide_neither_a_model_that_moved_nor_a_looser_function(lab):
    lab.pinned(data=Rows(TABLE, encode, 8), tolerance=Tolerance(lambda a, b: abs(a - b).max(), 1))
    lab.declare(data=Rows([*({"value": -value - 1.0} for value in range(200)), *TABLE], encode, 8))
    lab.model(scale=2)
    lab.run(modes.UPDATE).fails("moved")
    lab.model()
    lab.declare(tolerance=Tolerance(lambda a, b: abs(a - b).max() / 9, 1))
    lab.run(modes.UPDATE).fails("weaker", "gives lower losses")


def test_another_encode_is_stale_and_hides_no_other_model(lab):
    lab.pinned(data=Rows(TABLE, encode))
    lab.declare(data=Rows(TABLE, lambda rows: {"x": 2 * encode(rows)["x"]}))
    lab.run().fails("stale", "data (Rows(lambda)) changed")
    lab.model(scale=2)
    lab.run(modes.UPDATE).fails("weaker", "it is unknown how far the model moved")


@pytest.mark.parametrize(("error", "words"), [(3, "has l1 loss 3"), (np.nan, "has NaN")])
def test_a_failure_names_its_row_and_a_batch_does_not_dilute_it(lab, error, words):
    lab.script.extra_loss = lambda label, inputs: np.where(inputs["x"] == 18.5, error, 0)
    lab.declare(data=Rows(TABLE, encode, 8))
    lab.run(modes.UPDATE).fails("inaccurate", words, "row 17; 1 of 40 rows is over the limit")


def test_a_score_counts_each_row_once_and_reads_any_column(lab):
    table = [row | {"seen": datetime.date(2026, 1, 1), "other": object()} for row in TABLE[:21]]
    score = Score(accuracy, on=parity, truth="label", max_drop=0.1)
    (result,) = lab.pinned(data=Rows(table, encode, 8), tolerance=score).scores
    assert (result.rows, result.score) == (21, 1)
    lab.declare(data=Rows([row | {"id": 0} for row in table], encode, 8))
    lab.run().passes()
    lab.declare(data=Rows([table[0] | {"label": 1}, *table[1:]], encode, 8))
    lab.run().fails("stale")


def test_repeats_count_once_and_are_named(lab):
    lab.declare(data=Rows([*TABLE, TABLE[3] | {"id": 7}], encode), holdout=Rows([{"value": -3.0}, TABLE[5]], encode))
    lab.run(modes.UPDATE).passes("row 40 repeats row 3 in value; 1 repeat left out", "holdout row 1 is in data too")
    assert (lab.pin.matched.data.count, lab.pin.matched.holdout.count) == (40, 1)


def raises_at_row_17(rows):
    return {"x": np.array([[value / (value != 18.5)] for value in rows["value"]])}


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"data": Rows([{"id;value": "1;2"}], encode)}, "read the file with the separator ';'"),
        ({"data": Rows([], encode)}, "data: the table has no rows"),
        ({"data": Rows([{"values": 1}], encode)}, 'no column "value", which encode reads\n\nDid you mean "values"?'),
        ({"data": Rows(with_cell(0, value=None), encode)}, 'row 0 has an empty cell in the column "value"'),
        ({"data": Rows(with_cell(9, value=np.nan), encode)}, 'row 9 has an empty cell in the column "value"'),
        ({"data": Rows(with_cell(9, value=""), encode)}, 'row 9 has an empty cell in the column "value"'),
        ({"data": Rows(with_cell(9, value=object()), encode)}, "row 9 holds a value of the type object"),
        ({"data": Rows(TABLE, raises_at_row_17, 8)}, "at row 17, encode raised ZeroDivisionError"),
        ({"data": Rows(TABLE, lambda rows: {"x": encode(rows)["x"][:4]})}, "encode got 8 rows and returned 4"),
        ({"data": Rows(TABLE, lambda rows: None)}, "encode returned a NoneType"),
        ({"data": Rows("texts.csv", encode)}, "pandas.read_csv('texts.csv')"),
        ({"data": Rows({"train": [], "test": []}, encode)}, "If train, test are splits, choose one"),
        ({"data": Rows(["a text"], encode)}, "row 0 is a str, not a dict"),
        ({"data": [Rows(TABLE, encode)]}, "Give one Rows by itself"),
        (
            {"tolerance": Score(accuracy, on="y", truth="labels", max_drop=0.1)},
            'no column "labels", which a score reads',
        ),
        (
            {
                "data": Rows(with_cell(4, label=None), encode),
                "tolerance": Score(accuracy, on="y", truth="label", limit=1),
            },
            'row 4 has an empty cell in the column "label"',
        ),
        *(({"holdout": share}, "is not between 0 and 1") for share in (0, 1, 30, -0.1, True, float("nan"))),
        ({"holdout": 1e-9}, "of 40 rows leaves none for the holdout"),
        ({"data": [sample(1)], "holdout": 0.999}, "of 1 sample leaves none for data"),
        ({"holdout": Rows(TABLE[:5], encode)}, "every row is in data too"),
    ],
)
def test_bad_input_is_named(lab, keywords, words):
    lab.declare(**{"data": Rows(TABLE, encode), **keywords})
    lab.run(modes.UPDATE).fails("invalid", words)


@pytest.mark.parametrize("batch", [0, [], [1, 2.5], True, "8"])
def test_a_batch_is_whole_numbers(batch):
    with pytest.raises(ValueError, match="whole numbers above 0"):
        Rows(TABLE, encode, batch)


@pytest.mark.parametrize(
    ("library", "make"),
    [
        ("pandas", lambda pandas: pandas.DataFrame([*TABLE, {}], index=range(41, 0, -1))),
        ("polars", lambda polars: polars.DataFrame(TABLE)),
        ("pyarrow", lambda pyarrow: pyarrow.Table.from_pylist(TABLE)),
        ("datasets", lambda datasets: datasets.Dataset.from_list(TABLE)),
    ],
)
def test_every_kind_of_table_gives_the_same_pin(lab, library, make):
    table = make(pytest.importorskip(library))
    lab.pinned(data=Rows(TABLE, encode), holdout=0.3)
    lab.declare(data=lambda: Rows(table, encode))
    lab.run().passes()
    if library != "datasets":
        lab.declare(data=table)
        lab.run().fails("invalid", "Write Rows(table, encode)")


@pytest.mark.parametrize("read", [lambda rows: {**rows}, lambda rows: dict(rows.items()), lambda rows: rows.copy()])
def test_an_encode_that_takes_all_columns_tells_rows_apart_by_all(read):
    def both(rows):
        return {"x": np.add(rows["a"], read(rows)["b"])}

    assert len(RowReader(Rows([{"a": 1, "b": 1}, {"a": 1, "b": 2}], both), "data", ()).keys) == 2


def test_samples_keep_their_side_of_a_share(lab):
    lab.pinned(data=[sample(number) for number in range(1, 30)], holdout=0.3)
    assert 3 < lab.pin.matched.holdout.count < 15
    lab.declare(data=[sample(number) for number in range(60, 0, -1)])
    lab.run(modes.UPDATE).passes("1 pin written")


_KEYS = st.sets(st.integers(0, 2**64 - 1), min_size=1, max_size=40)


@given(_KEYS, _KEYS, st.lists(st.integers(1, 9), min_size=1, max_size=3, unique=True))
def test_each_row_is_in_one_call_and_new_rows_disturb_no_call(old, new, batch):
    def calls(dealt):
        return [(keys.tolist(), size) for keys, size in dealt.calls()]

    before = RowCalls.dealt(np.array(sorted(old), np.uint64), batch)
    after = calls(RowCalls.dealt(np.array(sorted(old | new), np.uint64), batch, before))
    assert after[: len(before.sizes)] == calls(before)
    assert sorted(key for keys, _ in after for key in keys) == sorted(old | new)
    assert all(size in batch and 0 < len(keys) <= size for keys, size in after)


def test_on_a_real_runtime_diff_counts_rows_and_the_export_takes_one(project, capsys):
    def declare(count):
        table = f"[{{'x': row}} for row in support.batch(0, {count})]"
        rows = f"Rows({table}, lambda rows: np.stack(rows['x']))"
        project.declare(prelude="from pytest_gpt import Rows", data=rows, holdout="0.3")

    declare(40)
    project.run("--trt-update").passes("rows without a miss show")
    (project.path / "old.json").write_text(project.pin_path.read_text())
    for count, accept, status in (50, [], 0), (38, ["--trt-accept-only=weaker"], 1):
        declare(count)
        project.run("--trt-update", *accept).passes("1 pin written")
        assert cli.main(["diff", "old.json", str(project.pin_path)]) == status
    assert "pinned row" in capsys.readouterr().out
    data = Rows([{"x": row} for row in batch(0, 20)], lambda rows: np.stack(rows["x"]))
    with load(tune(model="model.onnx", data=data, tolerance=Tolerance("cos", 0.01)).export("deploy")) as engine:
        assert [len(array) for array in engine(x=batch(1, 1)).values()] == [1]


@pytest.mark.parametrize("error", [1e6, np.nan])
def test_the_places_that_only_fill_a_batch_are_judged_too(lab, error):
    lab.script.extra_loss = lambda label, inputs: np.where(np.arange(len(inputs["x"])) >= 50, error, 0)[:, None]
    lab.declare(data=Rows(TABLE, encode, [1, 64]))
    lab.run(modes.UPDATE).fails("inaccurate")


def test_every_check_judges_row_by_row(lab):
    lab.script.loss = lambda route: 0.3
    lab.pinned(data=Rows(TABLE, encode, 8), tolerance=Tolerance(lambda a, b: abs(a - b).sum(), 1))


def test_another_batch_hides_no_other_model(lab):
    lab.pinned(data=Rows(TABLE, encode))
    lab.declare(data=Rows(TABLE, encode, [1, 128]))
    lab.run().fails("stale")
    lab.model(scale=1.001)
    lab.run(modes.UPDATE).fails("weaker", "it is unknown how far the model moved")


def test_a_renamed_test_is_held_to_the_calls_of_its_pin(lab):
    lab.pinned(data=Rows(TABLE[:20], encode))
    lab.pinned(data=Rows(TABLE, encode))
    lab.test = "test.py::renamed"
    lab.model(scale=2)
    lab.run(modes.UPDATE).fails("moved")


def test_a_column_that_is_read_for_some_rows_only_is_refused(lab):
    def with_a_fallback(rows):
        return encode({"value": rows["id"] if 18.5 in rows["value"] else rows["value"]})

    lab.declare(data=Rows(TABLE, with_a_fallback))
    lab.run(modes.UPDATE).fails("invalid", 'reads the column "id" at row')
