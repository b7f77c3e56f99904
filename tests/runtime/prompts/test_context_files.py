"""AGENTS.md and skills."""

import os

import pytest
from scripted import call, done, plan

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
    lab.run_task(max_steps=2, yes=True)
    assert server.requests[0].system == server.requests[1].system
    lab.resume(max_steps=3)
    assert "New rule" in server.requests[2].system and "AGENTS.md has changed" in lab.said()


@pytest.mark.parametrize(
    ("text", "listed"),
    [
        ("\ufeff" + FRONT.replace("\n", "\r\n"), "Fit peaks"),
        ("\n--- \ndescription: Use when: C# or issue #3\n---", "Use when: C# or issue #3"),
        ("---\ndescription: One\n  two: three\nmetadata:\n  a: b\n---", "One two: three"),
        ("---\ndescription: >\n  One\n  two\n---\n", "One two"),
        ("---\ndescription: 'It''s so'\nargument-hint: [a] [b]\n---\n", "It's so"),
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
        (SKILL, b"secretly", "front matter"),
        (SKILL, b"---\nname: secretly\n---", "no description"),
        (SKILL, b"---\ndescription: 'secretly\n---", "not YAML"),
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


@pytest.mark.slow
def test_a_folder_with_no_skill_file_is_named(lab, server):
    lab.write(".agents/skills/group/fit/SKILL.md", FRONT)
    server.will(done())
    assert "skills/group is left out: it has no SKILL.md" in lab.cli(*lab.one_task()).err
