"""Jupyter notebooks, which the file tools take as cells."""

import json
import re

import pytest
from scripted import call

TOKEN = "ghp_" + "aB3dE6gH9jK2" * 3
PLOT = {"output_type": "display_data", "data": {"image/png": "QUJD" * 9000, "text/plain": ["Fig"]}}
ERROR = {"output_type": "error", "ename": "E", "evalue": "", "traceback": ["\x1b[0;31mKeyError"]}


def cell(source, *outputs):
    metadata = {"source": "x = 1"}
    return {"cell_type": "code", "metadata": metadata, "outputs": outputs, "source": source}


def notebook(*cells, **layout):
    document = {"metadata": {"a": {"source": "x = 1"}}, "cells": cells, "nbformat": 4}
    return json.dumps(document, **{"indent": 1} | layout)


def edit(old, new, **more):
    return call("edit_file", path="n.ipynb", old=old, new=new, **more)


def test_it_is_read_and_searched_as_cells(lab, results):
    image = cell(f"![](data:image/png;base64,{'QUJD' * 99})")
    lab.write("n.ipynb", notebook(cell(["a\n", 'b("µ")'], PLOT, ERROR), image))
    shown, found, raw = results(
        call("read_file", path="n.ipynb"),
        call("search_files", text='b("µ'),
        call("read_file", path="n.ipynb", encoding="utf-8"),
    )
    assert shown.splitlines()[1:] == [
        *("[Cell 1, code]", "a", 'b("µ")'),
        *("[Output]", "Fig", "[image/png is not shown]", "KeyError"),
        *("[Cell 2, code]", "![](data:image/png;base64,…)"),
    ]
    assert 'line 4: b("µ")' in found and raw.startswith('{\n "metadata"')


def test_a_long_one_comes_in_pages_with_no_secret(lab, results, read_on):
    printed = {"output_type": "stream", "text": ["." * 980, f" {TOKEN} ", "." * 50_000, "end"]}
    lab.write("n.ipynb", notebook(*(cell(f"k{n} = '{TOKEN}'", printed) for n in range(9))))
    pages = results(call("read_file", path="n.ipynb"), read_on)
    assert len(pages) == 2 and "aB3d" not in "".join(pages)
    assert re.findall(r"k(\d) = '\*+'", "".join(pages)) == list("012345678")


@pytest.mark.parametrize("layout", [{}, {"indent": None}, {"indent": "\t", "ensure_ascii": False}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_edit_changes_no_other_byte(lab, results, layout, encoding):
    def stored(*sources):
        text = notebook(*(cell(source, PLOT) for source in sources), **layout)
        return text.replace("\n", "\r\n").encode(encoding)

    path = lab.write("n.ipynb", stored([], ["# µ\n", "x = 1\n", 'f("a")'], "old\nold", ["z"]))
    said = results(
        edit('x = 1\nf("a")\n', 'x = 2\ny = "\\t"\nf("a")\n'), edit("old", "new", all=True)
    )
    assert said == ["Edited n.ipynb.", "Edited n.ipynb in 2 places."]
    lines = ["# µ\n", "x = 2\n", 'y = "\\t"\n', 'f("a")']
    assert path.read_bytes() == stored([], lines, "new\nnew", ["z"])


def test_a_line_is_added_to_a_cell_of_one(lab, results):
    path = lab.write("n.ipynb", notebook(cell(["a"])))
    results(edit("a", "a\nb"))
    assert path.read_text() == notebook(cell(["a\n", "b"]))


def test_what_is_unclear_or_would_break_it_is_refused(lab, results):
    text = notebook(cell(["a = 1"], ERROR), cell([f"a = 1\nkey = '{TOKEN}'"]))
    path = lab.write("n.ipynb", text)
    several, output, mask, raw, written = results(
        edit("a = 1", "a = 2"),
        edit("KeyError", ""),
        edit(f"key = '{'*' * 40}'", ""),
        edit('"nbformat": 4', "oops", encoding="utf-8"),
        call("write_file", path="n.ipynb", content="[Cell 1, code]\na = 2"),
    )
    assert "2 times, at lines 3, 7" in several and "is not in" in output
    assert "secret's mask" in mask and "no longer open" in raw and "no longer open" in written
    assert path.read_text() == text


def test_a_damaged_one_is_plain_text_and_can_be_mended(lab, results):
    path = lab.write("n.ipynb", "<<<<<<<\n" + notebook())
    shown, _ = results(call("read_file", path="n.ipynb"), edit("<<<<<<<\n", ""))
    assert shown.startswith("<<<<<<<\n{") and path.read_text() == notebook()
