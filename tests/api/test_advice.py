"""A mistake in the Python API gets the advice that mends it."""

import inspect

import pytest

import fcdb
from fcdb import errors


def test_every_method_refuses_an_unknown_keyword_before_it_does_anything(stored):
    for owner in (stored, stored["tiny"]):
        methods = dict(inspect.getmembers(type(owner), inspect.isfunction))
        public = [name for name in methods if not name.startswith("_")]
        assert len(public) > 8
        for name in public:
            with pytest.raises(fcdb.FcdbError, match="no option 'mistyped'") as raised:
                getattr(owner, name)(mistyped=1)
            assert isinstance(raised.value, TypeError)


def test_every_function_refuses_an_unknown_keyword():
    for function in (fcdb.open, fcdb.table, fcdb.Run):
        with pytest.raises(fcdb.FcdbError, match="no option 'mistyped'"):
            function(mistyped=1)


@pytest.mark.parametrize(
    ("call", "meant"),
    [
        (lambda db: db["tiny"].states(redout="end"), "readout"),
        (lambda db: db["tiny"].patch(were="true"), "where"),
        (lambda db: db["tiny"].patch(revers=False), "reverse"),
        (lambda db: db.ingest("absent", tokeniser=None), "tokenizer"),
        (lambda db: db.generate("absent", layer=3), "layers"),
    ],
)
def test_a_mistyped_keyword_suggests_the_right_one(stored, call, meant):
    with pytest.raises(errors.UsageError, match=f"Did you mean {meant}"):
        call(stored)


@pytest.mark.parametrize(
    ("table", "command"),
    [("patching", "patch"), ("Patch_Curves", "patch"), ("cross_transfer", "transfer")],
)
def test_a_missing_table_names_the_command_that_makes_it(stored, table, command):
    with pytest.raises(errors.SqlError, match=f"`fcdb {command}`"):
        stored.sql(f"from {table}")


def test_a_removed_experiment_is_named_as_gone(transferred):
    exp = transferred["teacher"]
    transferred.remove("teacher")
    for use in (exp.info, exp.states, exp.headline, lambda: exp.sql("from queries")):
        with pytest.raises(errors.NotFoundError, match="'teacher' is no longer in"):
            use()
    with pytest.raises(errors.NotFoundError, match=r"no experiment 'teacher'.*Choose from pupil"):
        transferred["teacher"]


def test_an_option_that_is_no_slip_gets_the_whole_list(db, llama_folder):
    with pytest.raises(errors.UsageError, match=r"'num_beams'. Choose from .*max_new_tokens"):
        db.generate(llama_folder, ["It is"], num_beams=2)


@pytest.mark.parametrize("option", [{"limit": "5"}, {"seed": 1.5}, {"max_tokens": True}])
def test_an_option_of_the_wrong_type_is_named(db, llama_folder, option):
    with pytest.raises(errors.UsageError, match=f"{next(iter(option))} must be a whole number"):
        db.plan(llama_folder, ["It is"], **option)


@pytest.mark.parametrize("has_label", [False, True])
def test_the_studys_analyses_name_what_plain_texts_lack(db, llama_folder, has_label):
    rows = [{"text": f"It is {n}"} | ({"label": n % 2} if has_label else {}) for n in range(20)]
    exp = db.ingest(llama_folder, rows, layers=1, quiet=True)
    functions = ["probe", "make_folds", "transfer", "label_swap_accuracy", "independent_groups"]
    for name in [*functions, "commitment"]:
        arguments = [exp.load_lens()] if name == "commitment" else []
        with pytest.raises(errors.NotApplicableError, match=r"exp\.probe"):
            getattr(fcdb.analysis, name)(exp.states(), *arguments)
