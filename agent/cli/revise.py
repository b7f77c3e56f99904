"""These actions change or remove what is stored. Each takes --dry-run."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from agent import Agent, Memory, UsageError
from agent.cli.status import agent_named, show_stale
from agent.cli.terminal import Terminal, command, confirm, print_json, print_warning
from agent.common.text import GENERATED_ID, counted, one_line, printable, some_of

LISTED = 30  # paths or remembered texts, a line each
NAMED = 20  # tasks or findings, on one line
UNCHANGED = "Nothing was changed."
NOT_REWOUND = "The workspace is not rewound: its files are as the original agent left them."


def do_preview(args: Namespace) -> None:
    agent = agent_named(args.resume, args)
    found, out = agent.preview(), _terminal(args)
    _show_changes(out, agent.id or "", asdict(found), args)
    if not (found.differences or found.stale):
        out.say("The plan is as it was, and no task is stale.")
    out.say(UNCHANGED)


def do_redo(args: Namespace) -> None:
    name, pattern = args.redo
    agent = agent_named(name, args)
    done, out = agent.redo(pattern, dry_run=args.dry_run), _terminal(args)
    _show_changes(out, agent.id or "", asdict(done), args)
    if not (done.reset or done.dropped):
        out.say("No task that has begun matches, so none was reset.")
    elif args.dry_run:
        out.say(UNCHANGED)
    else:
        _show_continuation(out, agent, args)


def do_undo(args: Namespace) -> None:
    agent, out = agent_named(args.undo, args), _terminal(args)
    agreed = args.yes and not args.dry_run
    if not agreed:
        undone = asdict(agent.undo(args.at, dry_run=True))
        _show_undone(out, undone, is_done=False)
        is_cut_off = agent.show()["undoing"]
        agreed = (_has_work(undone) or is_cut_off) and _is_agreed("Undo it?", args)
    if agreed:
        undone = asdict(agent.undo(args.at))
        _show_undone(out, undone, is_done=True)
    if not _has_work(undone):
        out.say("There is nothing to undo.")
    elif agreed:
        _show_continuation(out, agent, args)
    else:
        out.say(UNCHANGED)
    if args.json:
        print_json({"id": agent.id, "undone": bool(agreed) and _has_work(undone), **undone})


def do_fork(args: Namespace) -> None:
    source = agent_named(args.fork, args)
    files = {"workspace": args.workspace, "with_files": args.with_files}
    name = source.fork(args.at, id=args.id, dry_run=args.dry_run, **files)
    errors = Terminal(sys.stderr)
    where = f"It works in {args.workspace}" if args.workspace else NOT_REWOUND
    if args.workspace:
        where += ", with the files of that moment." if args.with_files else ", as that folder is."
    elif branch := source.show()["branch"]:
        where = f"Its own branch and worktree start from the latest commit of {branch['name']}."
    moment = f"before its task {args.at}" if args.at else "as it stands"
    errors.say(f"{'Forked' if name else 'This would fork'} {source.id} {moment}. {where}")
    if args.json:
        print_json({"id": name, "source": source.id, "at": args.at})
    elif name:
        print(name)
    if name:
        errors.say("Start it, adding any new --model or --instructions, with: ", end="")
        errors.say((command(args, "--resume", name), "bold"))


def do_delete(args: Namespace) -> None:
    agent = agent_named(args.delete, args)
    goals, planned = _goals_by_id(args), agent.delete(dry_run=True)
    if args.yes and args.delete != planned.id and not GENERATED_ID.fullmatch(planned.id):
        # Run twice, `--delete watch --yes` would go on to take `watch-prod`.
        raise UsageError(
            f"{args.delete!r} is only part of {planned.id!r}. With --yes, give all of it."
        )
    _confirm_and_delete(args, [planned], goals, lambda discard: [agent.delete(discard=discard)])


def do_prune(args: Namespace) -> None:
    goals = _goals_by_id(args)
    planned = Agent.prune(args.dir, dry_run=True, only=goals)
    shown = [one.id for one in planned]  # not one that completes while the user is asked
    _confirm_and_delete(args, planned, goals, partial(Agent.prune, args.dir, only=shown))


def do_forget(args: Namespace) -> None:
    memory = Memory(args.dir, args.user, on_notice=print_warning)
    text = None if args.forget is True else args.forget
    out, user = _terminal(args), memory.user
    gone = memory.forget(text, dry_run=True)
    out.say(f"From the memory of {user}, this would go:" if gone else f"Nothing of {user}'s fits.")
    for one in gone[-LISTED:]:
        day = f"{one.at:%Y-%m-%d}" if one.at else " " * 10
        out.say(f"  {day}  {one.source}: {one_line(one.text, 200)}")
    if len(gone) > LISTED:
        out.say(f"  and {len(gone) - LISTED:,} earlier ones")
    agreed = bool(gone) and _is_agreed("Forget it for good?", args)
    if agreed:
        gone = memory.forget(text)
    if gone:
        done = "Removed from the facts, history, summary, index and backups."
        out.say(done if agreed else UNCHANGED)
    out.say("Agents' own records are untouched: --delete ID removes an agent.")
    if args.json:
        print_json({"user": user, "forgotten": agreed, "items": list(map(asdict, gone))})


def _terminal(args: Namespace) -> Terminal:
    """Return where the text goes: with --json, standard output is kept for that."""
    return Terminal(sys.stderr if args.json else sys.stdout)


def _is_agreed(question: str, args: Namespace) -> bool:
    return not args.dry_run and (args.yes or confirm(question))


def _show_continuation(out: Terminal, agent: Agent, args: Namespace) -> None:
    where = ("--workspace", args.workspace) if args.workspace else ()  # only a run stores it
    out.say("Continue with: ", (command(args, "--resume", agent.id or "", *where), "bold"))


def _show_changes(out: Terminal, agent_id: str, changes: dict[str, Any], args: Namespace) -> None:
    if args.json:
        print_json({"id": agent_id, "dry_run": args.dry_run, **changes})
    for line in changes["differences"]:
        out.say((line, "yellow"))
    _show_resets(out, changes, is_done=not args.dry_run)
    show_stale(out, agent_id, changes["stale"], args)


def _show_resets(out: Terminal, changes: dict[str, Any], *, is_done: bool) -> None:
    for past, verb, noun, names in (
        ("Reset", "reset", "task", changes["reset"]),
        ("Removed", "remove", "task", changes["dropped"]),
        ("Withdrew", "withdraw", "finding", changes["withdrawn"]),
    ):
        if names:
            lead = past if is_done else f"This would {verb}"
            out.say((f"{lead} {counted(len(names), noun)}: ", "bold"), some_of(names, NAMED))


def _has_work(undone: dict[str, Any]) -> bool:
    return any(undone[name] for name in ("restored", "removed", "reset", "dropped"))


def _show_undone(out: Terminal, undone: dict[str, Any], *, is_done: bool) -> None:
    left = [f"{path} ({cause})" for path, cause in undone["left"].items()]
    for past, verb, paths in (
        ("Restored", "restore", undone["restored"]),
        ("Removed", "remove", undone["removed"]),
        ("Left alone", "leave alone", left),
    ):
        if paths:
            lead = past if is_done else f"This would {verb}"
            out.say((f"{lead} {counted(len(paths), 'path')}:", "bold"))
        for path in paths if paths is left else paths[:LISTED]:
            out.say(f"  {path if path.isprintable() else repr(path)}")
        if len(paths) > LISTED and paths is not left:
            out.say(f"  and {len(paths) - LISTED:,} more, which --json lists")
    if names := some_of(map(printable, undone["others"]), LISTED):
        out.say(f"These changed outside the agent's calls and commands, and stay: {names}")
    _show_resets(out, undone, is_done=is_done)
    if undone["not_covered"]:
        out.say((f"The file history does not cover: {undone['not_covered']}.", "yellow"))
    if undone["warning"]:
        out.say((undone["warning"], "yellow"))
    if names := some_of(undone["unrecorded"], 10):
        out.say((f"No history was kept of these tasks, so their changes stay: {names}", "yellow"))
    if undone["saved_in"]:
        saved = "was overwritten or removed is" if is_done else "it overwrites or removes would be"
        out.say(f"What {saved} saved in {undone['saved_in']}")


def _confirm_and_delete(
    args: Namespace, planned: list[Any], goals: dict[str, str], delete: Callable[..., list[Any]]
) -> None:
    """Show what a dry run of `delete` has `planned`, and call it if the user agrees."""
    out, removed = _terminal(args), planned
    out.say("This would be deleted:" if planned else "There is no completed agent to prune.")
    for one in planned:
        out.say(f"  {one.id}  {one.bytes / 1e6:,.1f} MB  {' '.join(goals[one.id][:100].split())}")
        if one.kept:
            names = some_of((os.path.relpath(path) for path in one.kept), 10)
            out.say((f"    Kept, since Stayer did not make them: {names}", "yellow"))
        if one.branch:
            out.say(f"    Its worktree goes too, and the branch {one.branch} stays.")
        if one.set_aside:
            fate = "They are kept, since nobody is asked" if args.yes else "They go too"
            what = "No commit has these" if one.branch else "--undo set these aside"
            out.say((f"    {what}, and each may be the only copy. {fate}:", "yellow"))
        for path in one.set_aside:
            out.say(f"      {printable(os.path.relpath(path))}")
    agreed = bool(planned) and _is_agreed("Delete it for good?", args)
    if agreed:
        shown = [path for one in planned for path in one.set_aside]
        removed = delete(discard=() if args.yes else shown)
        names = ", ".join(one.id for one in removed) or "none"
        others = "Checkouts and branches" if any(one.branch for one in removed) else "Workspaces"
        out.say(f"Deleted {names}. {others} are untouched.")
        for one in removed:
            if one.set_aside:
                folder = os.path.commonpath([path.parent for path in one.set_aside])
                what = "no commit has" if one.branch else "--undo set aside"
                out.say(f"What {what} is kept in {printable(os.path.relpath(folder))}")
    elif planned:
        out.say(UNCHANGED)
    if args.json:
        print_json({"deleted": agreed, "agents": list(map(asdict, removed))})


def _goals_by_id(args: Namespace) -> dict[str, str]:
    return {one.id: f"{one.status}: {one.goal}" for one in Agent.list(args.dir, user=args.user)}
