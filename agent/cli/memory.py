"""--memory: show what is known of a user."""

import sys
from argparse import Namespace

from agent import Memory
from agent.cli.printing.terminal import Terminal, print_warning
from agent.cli.printing.text import print_json
from agent.state.clean import one_line


def main(args: Namespace) -> int:
    memory, out = Memory(args.dir, args.user, on_notice=print_warning), Terminal(sys.stdout)
    shown = memory.show()
    facts, summary = shown["facts"], shown["summary"]
    if args.json:
        print_json(shown)
        return 0
    if not (shown["turns"] or facts or summary):
        out.say(f"Nothing is known of {memory.user}.")
        return 0
    out.say(f"{memory.user}: {shown['turns']:,} turns, in {memory.folder}")
    out.say(("\nFacts", "bold"), "" if facts else "\n  None yet. A language model finds them.")
    for fact in facts:
        quote = (one_line(fact["quote"], 200), "dim")
        out.say(f"  {fact['at']:%Y-%m-%d}  {fact['key']}: {fact['value']}  ", quote)
    if summary:
        out.say((f"\nSummary, of {summary['at']:%Y-%m-%d}", "bold"), f"\n  {summary['text']}")
    out.say(("\nSaid lately", "bold"))
    for turn in shown["recent"]:
        if turn["speaker"] != "assistant":
            who = memory.user if turn["speaker"] == "user" else turn["speaker"]
            out.say(f"  {turn['at']:%Y-%m-%d %H:%M}  {who}: {one_line(turn['text'], 300)}")
    return 0
