"""--memory and --forget."""

import sys
from argparse import Namespace
from dataclasses import asdict

from agent.cli.terminal import Terminal, confirm
from agent.cli.text import print_json
from agent.memory.briefing import speaker_of
from agent.memory.history import ASSISTANT
from agent.memory.memory import Memory
from agent.state.clean import one_line

SHOWN = 30


def _memory(args: Namespace) -> Memory:
    errors = Terminal(sys.stderr)
    return Memory(args.dir, args.user, on_notice=lambda text: errors.say((text, "yellow")))


def show_memory(args: Namespace) -> int:
    store = _memory(args)._store
    notes, out = store.notes(), Terminal(sys.stdout)
    if args.json:
        shown = notes.model_dump(include={"facts", "summary", "recent", "turns"})
        print_json({"user": store.user, **shown})
        return 0
    if not (notes.turns or notes.learnt):
        out.say(f"Nothing is known of {store.user}.")
        return 0
    out.say(f"{store.user}: {notes.turns:,} turns, in {store.folder}")
    out.say(
        ("\nFacts", "bold"), "" if notes.facts else "\n  None yet. A language model finds them."
    )
    for fact in notes.facts:
        out.say(
            f"  {fact.at:%Y-%m-%d}  {fact.key}: {fact.value}  ", (one_line(fact.quote, 200), "dim")
        )
    if notes.summary:
        out.say((f"\nSummary, of {notes.summary.at:%Y-%m-%d}", "bold"), f"\n  {notes.summary.text}")
    out.say(("\nSaid lately", "bold"))
    for turn in notes.recent:
        if turn.speaker != ASSISTANT:
            who = speaker_of(turn, store.user)
            out.say(f"  {turn.at:%Y-%m-%d %H:%M}  {who}: {one_line(turn.text, 300)}")
    return 0


def forget(args: Namespace) -> int:
    memory, text = _memory(args), None if args.forget is True else args.forget
    out, user = Terminal(sys.stderr if args.json else sys.stdout), memory._store.user
    gone = memory.forget(text, dry_run=True)
    out.say(f"From the memory of {user}, this would go:" if gone else f"Nothing of {user}'s fits.")
    for one in gone[-SHOWN:]:
        day = f"{one.at:%Y-%m-%d}" if one.at else " " * 10
        out.say(f"  {day}  {one.source}: {one_line(one.text, 200)}")
    if len(gone) > SHOWN:
        out.say(f"  and {len(gone) - SHOWN:,} earlier ones")
    agreed = bool(gone) and not args.dry_run and (args.yes or confirm("Forget it for good?"))
    if agreed:
        gone = memory.forget(text)
    if gone:
        done = "Removed from the facts, history, summary, index and backups."
        out.say(done if agreed else "Nothing was changed.")
    out.say("Agents' own records are untouched: --delete ID removes an agent.")
    if args.json:
        print_json({"user": user, "forgotten": bool(agreed), "items": list(map(asdict, gone))})
    return 0
