"""These tests pack CSV, TSV and JSON Lines tables, as people and spreadsheets save them."""

import json
import math

import numpy as np
import pytest
from packing import column, commands_in, encoded, png, shades, write_files
from support import assert_same

TABLE = "Image Path,Label,Patient ID,Age,Score\nimg/0.png,dog,007,31,0.5\nimg/é.png,café,12,4,-2\n"
FILES = {"img/0.png": png(0), "img/é.png": png(1)}


def semicolons(text):
    return text.replace(",", ";").replace("0.5", "0,5")


def quoted(text, between=","):
    return "".join(f'"{line}"\n'.replace(",", f'"{between}"') for line in text.splitlines())


VARIANTS = {
    "plain": TABLE,
    "BOM": TABLE.encode("utf-8-sig"),
    "UTF-16 with tabs": TABLE.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": TABLE.encode("utf-16-be"),
    "Windows-1252": TABLE.encode("cp1252"),
    "semicolons and decimal commas": semicolons(TABLE),
    "sep=": "sep=;\n" + semicolons(TABLE),
    "pipes": TABLE.replace(",", "|"),
    "CRLF": TABLE.replace("\n", "\r\n"),
    "CR": TABLE.replace("\n", "\r"),
    "blank rows": "\n" + TABLE.replace("\n", "\n\n,,,,\n"),
    "a title": "Pets, 2024\n\n" + TABLE,
    "a padded title": "Pets;;;;\nExported;today;;;\n;;;;\n" + semicolons(TABLE),
    "header case and spacing": TABLE.replace("Label,Patient ID", " LABEL , patient-id "),
    "backslashes": TABLE.replace("/", "\\"),
    "decomposed accents": TABLE.replace("é", "e\u0301"),
    "quotes": quoted(TABLE),
    "padded quotes": quoted(TABLE, " , "),
    "empty columns": "".join(f",{line},,\n" for line in TABLE.splitlines()),
    "a repeated header": TABLE.replace("0.5\n", "0.5\n" + TABLE.splitlines()[0] + "\n"),
    "no last newline": TABLE.strip(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_way_of_saving_gives_the_same_samples(packer, variant):
    dataset = packer({**FILES, "list.csv": VARIANTS[variant]}, source="list.csv")
    assert (shades(dataset), dataset.classes) == ([0, 1], ["café", "dog"])
    assert_same(
        [{name: sample[name] for name in list(sample)[1:]} for sample in dataset],
        [
            {"label": 1, "patient_id": "007", "age": 31, "score": 0.5},
            {"label": 0, "patient_id": "12", "age": 4, "score": -2.0},
        ],
    )
    assert dataset.source(1) == "img/é.png"


@pytest.mark.parametrize(
    "save", [lambda rows: "\ufeff" + "\r\n\r\n".join(map(json.dumps, rows)), json.dumps]
)
def test_json_keeps_its_own_types(packer, save):
    rows = [
        {
            "file_name": "img/0.png",
            "Label": "dog",
            "id": "1",
            "boxes": [[1, 2.5]],
            "x": {"y": None},
        },
        {"file_name": "img\\é.png", "Label": "cat", "id": "2"},
    ]
    dataset = packer({**FILES, "a.jsonl": save(rows)}, source="a.jsonl")
    assert (shades(dataset), column(dataset, "label")) == ([0, 1], [1, 0])
    assert_same([dataset[0][n] for n in ("id", "boxes", "x")], ["1", [[1, 2.5]], {"y": None}])
    assert "boxes" not in dataset[1]


def test_other_files_are_bytes_and_masks_keep_their_ids(packer):
    ids = np.arange(24, dtype=np.uint8).reshape(4, 6)
    files = {"0.png": png(), "m.png": encoded(ids), "0.wav": b"RIFF"}
    table = 'photo,mask_path,audio,site,caption\n0.png,m.png,0.wav,a.com,"Hi,\n""you"""\n'
    sample = packer({**files, "a.csv": table})[0]
    assert sample.pop("image").shape == (4, 6, 3)
    assert_same(sample, {"mask": ids, "audio": b"RIFF", "site": "a.com", "caption": 'Hi,\n"you"'})


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "", "NA"], [1.0, math.nan, math.nan]),
        (["TRUE", "false"], [True, False]),
        (["1e-3", "+2.5", ".5"], [0.001, 2.5, 0.5]),
        (["1.234,5", "2"], [1234.5, 2.0]),
        (["1,234,567", "2"], [1234567, 2]),
        (["\u22121.5", "#DIV/0!"], [-1.5, math.nan]),
        ([str(2**60 + 1), "5"], [2**60 + 1, 5]),
        (["12 345", "7"], ["12 345", "7"]),
        (["12\xa0345", "7"], [12345, 7]),
        (["12e3", "5"], ["12e3", "5"]),
        (["+4912", "5"], ["+4912", "5"]),
        (["9" * 25, "5"], ["9" * 25, "5"]),
        ([str(2**60 + 1), ""], [str(2**60 + 1), ""]),
        (["1"] * 300 + ["x"], ["1"] * 300 + ["x"]),
    ],
)
def test_a_column_has_one_type_that_loses_nothing(packer, cells, values):
    table = "n;value\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells))
    assert repr(column(packer({"a.csv": table}), "value")) == repr(values)


@pytest.mark.parametrize(
    ("table", "flags", "field", "values"),
    [
        ("a;b\n1;1,234\n", "--decimal ,", "b", [1.234]),
        ("a;b\n1;1,234\n", "--decimal .", "b", [1234]),
        ("a;b\n1;1.500\n", "--decimal ,", "b", [1500]),
        ("a;b\n1;1,234\n", "--text b", "b", ["1,234"]),
        ("a,b\n1,кошка\n".encode("cp1251"), "--encoding", "b", ["кошка"]),
        ("a,b\n1,gone.jpg\n", "--text b", "b", ["gone.jpg"]),
    ],
)
def test_an_ambiguous_table_names_the_flag_that_settles_it(packer, table, flags, field, values):
    assert flags in packer.error({"a.csv": table})
    options = [*flags.split(), *["cp1251"] * (flags == "--encoding")]
    assert_same(column(packer((), *options), field), values)


def test_one_column_settles_the_decimal_mark_for_another(packer):
    assert_same(packer({"a.csv": "a\tb\n1.500\t0,25\n"})[0], {"a": 1500, "b": 0.25})
    assert_same(packer({"a.csv": "a\tb\n1,500\t0.25\n"})[0], {"a": 1500, "b": 0.25})
    assert_same(packer({"a.csv": "a,b\n1.500,2\n"})[0], {"a": 1.5, "b": 2})


def test_a_stray_word_among_numbers_is_pointed_out(packer):
    assert column(packer({"a.csv": "a,b\n0,1\n0,2\n0,(3)\n"}), "b") == ["1", "2", "(3)"]
    assert "'b' is not numbers, as line 4 has '(3)'" in packer.output


def test_labels(packer, tmp_path):
    def labels(cells, *options):
        table = "n,label\n" + "".join(f"0,{cell}\n" for cell in cells)
        dataset = packer({"a.csv": table}, *options)
        return dataset.classes, column(dataset, "label")

    assert labels(["3", "0"]) == ([], [3, 0])
    assert labels(["10", "02"]) == (["02", "10"], [1, 0])
    assert labels(["None", "cat"]) == (["None", "cat"], [0, 1])
    assert labels(["1", "none"]) == (["1", "none"], [0, 1])
    assert labels(['"1,2"', "5"]) == (["1,2", "5"], [0, 1])
    assert labels(["3", "", "N/A"], "--skip-bad") == ([], [3])
    (tmp_path / "names").write_text("0\n1\n10\n2\nCat\ncat")
    assert labels(["2", "10"], "--classes", tmp_path / "names")[1] == [3, 2]
    assert "--classes" in packer.error({"a.csv": "n,label\n0,cat\n0,Cat"})
    assert labels(["cat", "Cat"], "--classes", tmp_path / "names")[1] == [5, 4]


def test_bad_rows_are_all_listed_and_spoil_no_other(packer):
    table = TABLE + "img/gone.png,dog,1,2,3\nimg/0.png,,1,2,3\nimg/0.png,a,b,1,2,3\nTotal,2,,x,x\n"
    message = packer.error({**FILES, "a.csv": table})
    for line, why in enumerate(
        ["img/gone.png is not", "it has no label", "its cell '3' is in no column", "Total"], 4
    ):
        assert f"a.csv, line {line}: {why}" in message
    dataset = packer((), "--skip-bad")
    assert (dataset.classes, column(dataset, "age")) == (["café", "dog"], [31, 4])


def test_an_unmatched_quote_swallows_no_row(packer):
    assert "line 2" in packer.error({"a.csv": 'a,b\n1,"x\n2,y\n'})
    dataset = packer({"a.tsv": 'a\tb\n1\t"x\n2\t"y" z\n'}, source="a.tsv")
    assert column(dataset, "b") == ['"x', '"y" z']


@pytest.mark.parametrize(
    ("table", "field", "values"),
    [
        ("user,text\n" + "u,hi\n" * 5 + "z,see cat.jpg\nu,hi", "user", [*"uuuuuzu"]),
        ("file,notes\n" + "img/0.png,\n" * 9 + "img/0.png,dim", "notes", [""] * 9 + ["dim"]),
        ('n\tsentence\n1\t"Hi\n2\tand\n3\tbye"', "sentence", ['"Hi', "and", 'bye"']),
        ('n\tsentence\n1\t"Hi\nyou"', "sentence", ["Hi\nyou"]),
        ("file,label,\nimg/0.png,cat,3", "column_3", [3]),
        ("img/0.png 7\nimg/é.png 8\n", "label", [7, 8]),
        ("1,2\n3,4\n", "column_1", [1, 3]),
        ("Made,today\nfile,n\nimg/0.png,1", "n", [1]),
        ("Made,today\n\nphoto,n\nimg/0.png,1", "n", [1]),
    ],
    ids=range(9),
)
def test_no_row_or_column_is_lost(packer, table, field, values):
    assert column(packer({**FILES, "a.csv": table}, source="a.csv"), field) == values


def test_files_that_come_late_in_a_column_are_still_files(packer):
    table = "n,other\n" + "1,\n" * 300 + "2,img/é.png"
    assert shades(packer({**FILES, "a.csv": table}, "--skip-bad", source="a.csv")) == [1]


def test_the_header_and_the_delimiter_can_be_given(packer):
    files = {"a.csv": "a,cat\nb,dog\n"}
    assert column(packer(files, "--header=0"), "column_2") == ["cat", "dog"]
    assert column(packer({"a.csv": "x\ny\n1,2 a\n"}, "--header=2", "--delimiter=tab"), "y") == [
        "1,2 a"
    ]


def test_files_may_be_spread_over_folders_but_not_another_splits(packer):
    files = {"part1/1.jpg": png(1), "part2/2.jpg": png(2), "images_test/1.jpg": png(9)}
    files["train.jsonl"] = '{"id": 1}\n{"id": 2}'
    assert shades(packer(files, source="train.jsonl")) == [1, 2]


def test_a_mask_with_its_images_name_is_not_the_image(packer):
    files = {"a.png": png(1), "masks/a.png": png(2), "a.csv": "image,mask\na.png,a.png"}
    assert packer(files, source="a.csv")[0]["mask"][0, 0, 0] == 2


def test_splits_of_one_table_agree_on_labels(packer):
    dataset = packer({"a.csv": "label,split\ncat,train\ndog,Val\n"}, "--split=val")
    assert (dataset.classes, column(dataset, "label")) == (["cat", "dog"], [1])


def test_a_table_without_a_header_loses_no_row(packer):
    dataset = packer({**FILES, "a.csv": "img/0.png,dog\nimg/é.png,cat\n"})
    assert (shades(dataset), column(dataset, "label")) == ([0, 1], [1, 0])


def test_files_are_found_by_id_in_a_folder_beside_the_table(packer):
    files = {"train/007.jpg": png(1), "test/007.jpg": png(2), "train.csv": "id,breed\n007,pug\n"}
    dataset = packer(files, "--keys=image=id,label=Breed", source="train.csv")
    assert (shades(dataset), dataset.classes) == ([1], ["pug"])
    assert "--root" in packer.error({"other.csv": "id\n007\n"}, source="other.csv")
    assert shades(packer((), "--root", packer.source / "test", source="other.csv")) == [2]


def test_a_split_column_and_an_index_column(packer):
    write_files(packer.source, FILES)
    table = ",path,split\n0,img/0.png,train\n1,img/é.png,val\n"
    dataset = packer({"a.csv": table}, "--split=val", source="a.csv")
    assert (shades(dataset), column(dataset, "column_1")) == ([1], [1])


def test_labels_beside_folders_are_not_passed_over(packer):
    files = {"part1/a.png": png(), "part2/b.png": png(), "labels.csv": "id,label\na,x\nb,y\n"}
    assert packer(files).classes == ["x", "y"]
    offered = commands_in(packer.error({"other/c.png": png()}))
    assert [options[1] for _, options in offered] == ["class-folders", "manifest"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "a,b\n", "no samples"),
        ("a.csv", "a,A\n1,2\n", "two columns named 'a'"),
        ("a.jsonl", '{"a": 1}\n{"a": \n[1]', "line 3: it is not a JSON object"),
        ("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested deeper than the limit of 32"),
        ("a.jsonl", '{"label": 1}\n{"label": "x"}', "some are not"),
        ("a.xlsx", "PK", "Save it as CSV"),
    ],
)
def test_mistakes_are_named(packer, name, text, message):
    assert message in packer.error({name: text}, source=name)
