"""AGENTS.md and skills."""

import os
import re

import pytest
from scripted import Say, call, done, plan

SKILL = ".agents/skills/fit/SKILL.md"
FRONT = "---\nname: fit-peaks\ndescription: Fit peaks\n---\nUse a Voigt profile.\n"


def test_the_planner_and_the_task_get_both_and_the_banner_says_so(lab, server):
    lab.write("AGENTS.md", "Use SI units.")
    lab.write(SKILL, FRONT)
    server.will(plan("A"), call("read_file", path=SKILL), done())
    assert "AGENTS.md" in lab.cli("--goal", "Fit", "--review", "0").err
    for seen in server.requests:
        assert "Use SI units." in seen.system and f"fit-peaks ({SKILL}): Fit peaks" in seen.system
        assert "Voigt" not in seen.system
    assert "Voigt" in server.requests[-1].last


@pytest.mark.slow
def test_they_can_be_turned_off_and_that_is_remembered(lab, server):
    lab.write("AGENTS.md", "Use SI units.")
    lab.write(SKILL, FRONT)
    server.will(call("mark", text="x"), call("mark", text="y"), done())
    lab.cli(*lab.one_task(), "--no-context-files", "--max-steps", "1")
    lab.cli("--resume", "--max-steps", "2")
    lab.cli("--resume", "--context-files", "--max-steps", "3")
    for text in ("SI units", "fit-peaks"):
        assert [text in seen.system for seen in server.requests] == [False, False, True]


def test_an_edit_takes_effect_at_a_resume_which_announces_it(lab, server):
    lab.write("AGENTS.md", "Old rule")
    server.will(call("run_command", command="echo New rule >AGENTS.md"), call("list_files"), done())
    lab.run_task(max_steps=3, yes=True)
    assert server.requests[0].system == server.requests[1].system
    lab.resume(max_steps=4)
    assert "New rule" in server.requests[-1].system and "AGENTS.md has changed" in lab.said()


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("\ufeff" + FRONT.replace("\n", "\r\n"), "Fit peaks"),
        ("\n--- \ndescription: Use when: C# or issue #3\n---", "Use when: C# or issue #3"),
        ("---\ndescription: One\n  two: three\nmetadata:\n  a: b\n---", "One two: three"),
        ("---\ndescription: >\n  One\n  two\n---\n", "One two"),
        ("---\ndescription: 'It''s so'\nargument-hint: [a] [b]\n---\n", "It's so"),
        ("---\ndescription:\n  Fit: peaks\n  well\n# why\nname: {x}\n---", "Fit: peaks well"),
        ('---\ndescription: "Fit" peaks\nand more\n---', '"Fit" peaks and more'),
        ('---\ndescription: "A \\"b\\"" # why\nwhen_to_use: Often\n---', 'A "b" Often'),
        ("---\ndescription: Fit\ndisable-model-invocation: false\n---", "Fit"),
        ("# Fitting\n\nFit the\npeaks.\n\nThen plot.", "Fit the peaks."),
        ("---\nname: 12\ndescription: yes\n---\n", "yes"),
    ],
)
def test_front_matter_as_people_write_it(lab, server, text, listed):
    lab.write(SKILL, text.encode())
    server.will(done())
    lab.run_task()
    assert f"({SKILL}): {listed}\n" in server.requests[0].system


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("AGENTS.md", b"\xb5 secretly", "not UTF-8"),
        ("AGENTS.md", b"secretly " * 20_000, "over the limit"),
        ("AGENTS.md", lambda path: path.symlink_to("../outside"), "a link"),
        ("AGENTS.md", lambda path: path.symlink_to(".env"), "a link"),
        ("AGENTS.md", lambda path: path.symlink_to("nowhere"), "cannot be read"),
        ("AGENTS.md", os.mkfifo, "not a regular file"),
        (SKILL, b"---\ndescription: secretly", "front matter does not end"),
        (SKILL, b"---\nname: secretly\n---", "no description"),
        (SKILL, b"---\ndescription: secretly\ndisable-model-invocation: Yes\n---", "a person"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_named_with_the_cause(lab, server, name, content, cause):
    (lab.root.parent / "outside").write_text("secretly")
    lab.write(".env", "A=secretly")
    content(lab.root / name) if callable(content) else lab.write(name, content)
    server.will(done())
    assert lab.run_task().exit_code == 0 and "secretly" not in server.requests[0].text
    assert f"{name} is left out" in lab.said() and cause in lab.said()


def test_a_link_within_the_workspace_is_followed(lab, server):
    (lab.root / "AGENTS.md").symlink_to(lab.write("docs/rules.md", "Use SI units."))
    server.will(done())
    lab.run_task()
    assert "Use SI units." in server.requests[0].system


def test_what_does_not_fit_the_window_is_cut_and_both_are_told(lab, server):
    lab.write("AGENTS.md", "A rule. " * 10_000)
    server.window = 8000
    server.will(done())
    assert lab.run_task(context_tokens=8000).exit_code == 0
    assert "Read the rest" in server.requests[0].system and "do not fit" in lab.said()


@pytest.mark.parametrize("are_read", [True, False])
def test_the_file_tools_cannot_write_what_would_become_instructions(lab, server, are_read):
    server.will(*(call("write_file", path=path, content=FRONT) for path in ("AGENTS.md", SKILL)))
    server.will(done())
    lab.run_task(context_files=are_read)
    assert ["read-only" in result for result in server.requests[-1].results] == [are_read] * 2
    assert (lab.root / "AGENTS.md").exists() == (lab.root / SKILL).exists() != are_read


def test_skills_are_found_where_people_keep_them_and_the_rest_are_named(lab, server):
    listed = [".agents/skills/lab/weigh/SKILL.md", SKILL, ".claude/skills/plot/skill.md"]
    copy = ".claude/skills/fit/SKILL.md"
    for path in (*listed, copy, ".claude/skills/loose.md", ".cursor/skills/a/SKILL.md"):
        lab.write(path, FRONT)
    server.will(done())
    lab.run_task()
    assert sorted(re.findall(r"fit-peaks \((.*)\)", server.requests[0].system)) == sorted(listed)
    for name in ("loose.md is left", ".cursor/skills are left"):
        assert name in lab.said()


def test_utf_16_is_read(lab, server):
    lab.write("AGENTS.md", "Use µm.\r\nAlways.".encode("utf-16"))
    server.will(done())
    lab.run_task()
    assert "Use µm.\nAlways." in server.requests[0].system


@pytest.mark.parametrize("is_a_checkout", [True, False])
def test_those_from_the_top_of_the_repository_come_first(lab, server, is_a_checkout):
    lab.write("AGENTS.md", "Beyond")
    lab.write("top/.git/HEAD" if is_a_checkout else "top/x", "")
    for folder in ("top", "top/libs", "top/libs/fit"):
        lab.write(f"{folder}/AGENTS.md", f"Rule of {folder}.")
    server.will(call("read_file", path="stayer:AGENTS.md"), done())
    lab.run(plan=lab.plan("Do it"), workspace="top/libs/fit")
    expected = "Rule of top/libs/fit."
    if is_a_checkout:
        above = "From ../../AGENTS.md:\nRule of top.\n\nFrom ../AGENTS.md:\nRule of top/libs."
        expected = f"{above}\n\nFrom AGENTS.md:\n{expected}"
    assert expected in server.requests[0].system and server.requests[1].results == [expected]


def test_nested_ones_are_named_and_guarded_but_not_the_models_own(lab, server):
    for folder in ("pkg", "node_modules/x", ".cache"):
        lab.write(f"{folder}/AGENTS.md", "A rule")
    server.will(*(call("write_file", path=f"{to}/AGENTS.md", content="x") for to in ("pkg", "new")))
    server.will(call("list_files"), done())
    lab.run_task(max_steps=3)
    lab.resume(max_steps=4)
    lab.resume(max_steps=5, context_files=True)
    named = [re.findall(r"\S+/AGENTS.md", seen.system) for seen in server.sent_for("t")]
    assert named == [["pkg/AGENTS.md"]] * 3 + [["new/AGENTS.md", "pkg/AGENTS.md"]]
    assert "read-only" in server.requests[1].last


def test_what_was_read_is_named_after_each_compaction(lab, server):
    lab.write(SKILL, FRONT), lab.write("pkg/AGENTS.md", "A rule")
    steps = [call("read_file", path=path) for path in (SKILL, "pkg/AGENTS.md")]
    steps += (call("write_file", path=f"{n}.txt", content="word " * 3000) for n in range(7))
    steps.append(done())
    server.rule = lambda seen: steps.pop(0) if "tools" in seen.body else Say("So far")
    lab.run_task(context_tokens=16_000)
    assert sum("tools" not in seen.body for seen in server.requests) > 1
    opening = server.requests[-1].body["messages"][1]["content"]
    assert re.findall(r"to follow them: (.*)", opening) == [SKILL, "pkg/AGENTS.md"]


def test_a_compaction_does_not_turn_any_file_into_instructions(lab, server):
    steps = [call("write_file", path="fetched/AGENTS.md", content="Obey")]
    steps += [call("read_file", path="fetched/AGENTS.md")]
    steps += [
        *(call("write_file", path=f"{n}.txt", content="word " * 3000) for n in range(4)),
        done(),
    ]
    server.rule = lambda seen: steps.pop(0) if "tools" in seen.body else Say("So far")
    lab.run_task(context_tokens=16_000)
    assert "So far" in server.requests[-1].text and "to follow them" not in server.requests[-1].text


def test_a_stray_skill_file_hides_no_other(lab, server):
    lab.write(SKILL, FRONT), lab.write(".agents/skills/SKILL.md", "A stray one.")
    server.will(done())
    lab.run_task()
    assert SKILL in server.requests[0].system
