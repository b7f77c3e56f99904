"""A CSV or TSV file as `foreach`."""

import pytest
from scripted import call, done

RUN = "printf '%s|%s\\n' {item.name} {item.Temp_K} >> ledger"
SHEET = "name,Temp (K)\n007,1.10\nNA µ,\n"


def sweep(lab, content, name="s.csv", run=RUN):
    lab.write(name, content if isinstance(content, bytes) else content.encode())
    return lab.run(plan=lab.plan({"id": "fit", "foreach": name, "run": run}))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.csv", SHEET.replace("\n", "\r\n").encode("utf-8-sig")),
        ("s.CSV", SHEET.replace("\n", "\r").replace(",", ";")),
        ("s.csv", "sep=;\n" + SHEET.replace(",", ";")),
        ("s.csv", "sep=|\n" + SHEET.replace(",", "|")),
        ("s.csv", SHEET.replace(",", ", ")),
        ("s.csv", ",,,\n" + SHEET.replace("\n", ",,\n") + ",,,\n\n"),
        ("s.csv", '"","name"," Temp\nK "\n"1","007","1.10"\n"2","NA µ",""'),
        ("s.tsv", SHEET.replace(",", "\t")),
        ("s.tsv", SHEET.replace(",", "\t").encode("utf-16")),
    ],
)
def test_a_sheet_as_it_is_saved_gives_its_values_as_typed(lab, name, content):
    outcome = sweep(lab, content, name)
    assert lab.ledger() == ["007|1.10", "NA µ|"] and outcome.tasks[1]["id"] == "fit:007"


def test_commas_and_quoted_lines_stay_in_a_value(lab):
    sweep(lab, 'name;Temp, K\r\n"a\r\n""b"";";1,5\r\nc;2\r\n')
    assert lab.ledger() == ["a", '"b";|1,5', "c|2"]


@pytest.mark.parametrize(
    ("content", "run", "cause"),
    [
        (SHEET + "Pt\n", RUN, "line 4: its values do not match"),
        (SHEET + "Pt,1,5\n", RUN, "line 4: its values do not match"),
        ("Run 7,\n" + SHEET, RUN, "line 2: its values do not match"),
        (SHEET + SHEET, RUN, "line 4: it repeats"),
        (SHEET + '"Pt,1\nPd,2\n', RUN, "line 4: check its quotes"),
        ("name,Temp K,Temp_K\na,1,2\n", RUN, "two columns are named Temp_K"),
        (SHEET, "echo {item.Temp (K)}", "names {item.name}, {item.Temp_K}"),
        ("Pt\nPd\n", "echo {item}", "{item} is no column"),
        ("\n", RUN, "should name the columns"),
        (SHEET.encode("cp1252"), RUN, "Save it as UTF-8"),
        (f"{SHEET}ghp_{'aB3dE6gH9jK2' * 3},1\n".encode("utf-16"), RUN, "cannot be stored"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_sheet_that_could_be_misread_fails_with_the_cause(lab, content, run, cause):
    [task] = sweep(lab, content, run=run).tasks
    assert task["status"] == "failed" and cause in task["result"]


def test_a_model_adds_a_sweep_over_one_and_is_told_of_a_wrong_column(lab, server):
    lab.write("my samples.csv", SHEET)
    adding = {"description": "Fit", "foreach": "my samples.csv"}
    server.will(call("add_task", run=RUN, **adding))
    server.will(call("add_task", run="echo {item.kelvin}", allow_failure=True, **adding), done())
    lab.run_task(yes=True, repairs=0)
    assert "{item.kelvin} is no column" in server.requests[2].last
    assert lab.ledger() == ["007|1.10", "NA µ|"]
