"""The flags."""

import argparse
import sys
from typing import Any

RUNS = ("goal", "plan", "resume")
ACTIONS = (
    *RUNS,
    "worker",
    *("list", "show", "diff", "follow", "report", "health"),
    *("tell", "untell", "skip", "approve", "deny", "stop"),
    *("chat", "memory", "forget"),
    *("redo", "undo", "fork", "delete", "prune"),
)
SAFEGUARDS = ("sandbox", "network", "writable", "protect", "edit", "accept_changes", "mirror_files")
FOR_RUNS_AND_CHATS = ("semantic", "model_settings", "fallback_model", "summary_model")
STEERING = ("tell", "untell", "skip", "approve", "deny", "stop")
FOR_A_WORKER = (
    "worker",
    "dir",
    "concurrency",
    "temporal",
    "mirror",
    "no_wait",
    "notify",
    "json",
    "trust",
)
# Options that mean nothing with any other action.
GOES_WITH = {
    "dry_run": ("resume", "redo", "undo", "forget", "fork", "delete", "prune"),
    "mirror": (*RUNS, "list", "worker", "show", *STEERING),
    "temporal": (*RUNS, "worker", "show", *STEERING),
    "queue": RUNS,
    "concurrency": ("worker",),
    "task": ("show", "diff"),
    "at": ("fork", "undo"),
    "with_files": ("fork",),
    **dict.fromkeys(SAFEGUARDS, RUNS),
    "output_schema": RUNS,
    "timeout": ("chat",),
    **dict.fromkeys(FOR_RUNS_AND_CHATS, (*RUNS, "chat")),
    "request": ("tell", "approve", "deny"),
}


def program() -> str:
    """How the person started us, for the commands that we suggest."""
    script = sys.argv[0]
    return f"python {script}" if script.endswith(".py") else "stayer"


def build() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program(),
        usage=(
            '%(prog)s --goal "TEXT"   start an agent; Ctrl+C at any moment loses nothing\n'
            "       %(prog)s --list          see your agents\n"
            "       %(prog)s --resume [ID]   carry on where it stopped"
        ),
        description="Stayer runs an LLM agent for days or months, and survives being stopped.",
        epilog=(
            "exit codes: 0 completed, 1 failed, 2 bad usage, 3 needs a person, 70 a bug, "
            "75 try again later, 128+n stopped by signal n"
        ),
        allow_abbrev=False,
        add_help=False,
    )

    latest: dict[str, Any] = {"metavar": "ID", "nargs": "?", "const": True}
    switch: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
    several: dict[str, Any] = {"action": "extend", "nargs": "+"}

    add = parser.add_argument_group("start or resume (ID: a unique prefix or suffix)").add_argument
    add("-g", "--goal", metavar="TEXT", help="plan this goal into tasks, and run them")
    add("--plan", metavar="FILE", help="run the tasks of a YAML or JSON file")
    add(
        "-r", "--resume", metavar="ID", nargs="?", const=True, help="continue (default: the latest)"
    )
    add("--id", metavar="NAME", help="start this agent if it is new, otherwise continue it")
    add("--workspace", metavar="DIR", help="working directory (default: the current one)")
    add("--instructions", metavar="FILE", help="add this file to the system prompt")
    add(
        "--context-files",
        action=argparse.BooleanOptionalAction,
        help="give the model the workspace's AGENTS.md and skills (default: yes)",
    )

    add = parser.add_argument_group("see status and results").add_argument
    add("-l", "--list", action="store_const", const=True, help="list the agents")
    add("--show", **latest, help="its answer, progress, cost and pending requests")
    add("--follow", **latest, help="watch a running agent")
    add("--report", **latest, help="write an HTML report, and print its path")
    add("--task", metavar="ID", help="with --show: its transcript; with --diff: its changes")
    add("--health", action="store_const", const=True, help="find corruption, crashes and stalls")
    add("--json", action="store_true", help="print the result as JSON")
    add("-h", "--help", action="help", help="show this help")

    add = parser.add_argument_group("review and undo file changes").add_argument
    add("--diff", **latest, help="show its changes to the workspace")
    add("--undo", metavar="ID", help="restore the files, and reset the tasks")
    add("--at", metavar="TASK", help="with --undo or --fork: go back to before this task")
    add("--dry-run", action="store_true", help="show what would happen, and change nothing")
    add("--history", **switch, help="record files for --diff and --undo (default: yes)")
    add("--history-file-mb", type=float, metavar="MB", help="largest file recorded (default: 50)")
    add("--history-files", type=int, metavar="N", help="most files recorded (default: 30000)")
    add("--history-mb", type=float, metavar="MB", help="total history size (default: 500)")

    add = parser.add_argument_group("choose a model").add_argument
    add(
        "--provider",
        choices=("openai", "first", "ollama", "anthropic", "mock"),
        help="default: the first configured",
    )
    add("--model", help="the model's name")
    add("--model-settings", metavar="JSON", help='for each request, such as {"temperature": 0}')
    add("--fallback-model", metavar="NAME", help="takes over in an outage; or off")
    add("--summary-model", metavar="NAME", help="writes summaries and extracts facts; or off")
    add("--api", choices=("responses", "chat"), help="OpenAI API format")
    add("--tool-calls", choices=("auto", "native", "schema"), help="how the model calls tools")
    add("--context-tokens", type=int, metavar="N", help="context window, if it is not detected")
    add("--api-key-command", metavar="CMD", help="prints an API key; rerun when one is rejected")
    add("--mock-delay", type=float, metavar="SECONDS", help="delay per mock reply (default: 0.5)")

    add = parser.add_argument_group("sandbox and permit commands").add_argument
    add("--sandbox", **switch, help="confine every command (default: a model's, and checks)")
    add("--network", **switch, help="let the sandbox reach the network")
    add("--writable", **several, metavar="DIR", help="let the sandbox write here too; or off")
    add("--protect", **several, metavar="GLOB", help="files that the agent may not change; or off")
    add("--trust", action="store_true", help="trust the lines that the workspace's .env has now")
    add("--edit", **several, metavar="GLOB", help="files that the work is meant to change; or off")
    add("--accept-changes", action="store_true", help="accept unverified work or protected changes")
    add(
        "--allow",
        action="append",
        metavar="PATTERN",
        help="auto-approve simple commands like 'python *'",
    )
    add(
        "--yes",
        action=argparse.BooleanOptionalAction,
        help="auto-approve commands, and skip confirmations",
    )

    add = parser.add_argument_group("limit spending (over the agent's whole life)").add_argument
    add("--max-cost", type=float, metavar="USD", help="pause after spending this much")
    add("--max-tokens", type=int, metavar="N", help="pause after this many tokens")
    add("--max-steps", type=int, metavar="N", help="pause after this many model calls")
    add("--max-jobs", type=int, metavar="N", help="pause after this many commands")
    add("--price", metavar="IN,OUT", help="dollars per million tokens, where they are not known")

    add = parser.add_argument_group("approve, steer or stop an agent, running or not").add_argument
    add("--approve", metavar="ID", help="approve its pending request")
    add("--deny", nargs="+", metavar=("ID", "REASON"), help="deny its pending request")
    add("--tell", nargs=2, metavar=("ID", "TEXT"), help="send an instruction, answer or new goal")
    add("--untell", nargs=2, metavar=("ID", "TEXT"), help="withdraw a --tell containing TEXT")
    add("--skip", nargs=2, metavar=("ID", "TASK"), help="continue without this task")
    add("--request", type=_requests, metavar="N", help="which request: one, or a sweep's, as 3-6")
    add("--stop", metavar="ID", help="stop it, and end its commands")

    add = parser.add_argument_group("check the result").add_argument
    add("--check", metavar="CMD", help="the goal is reached only when this exits 0")
    add("--output-schema", metavar="FILE.json", help="the JSON Schema that the result must fit")
    add("--repairs", type=int, metavar="N", help="repairs of failed tasks per goal (default: 3)")
    add("--review", type=int, metavar="N", help="most reviews per goal (default: 3 for a --goal)")

    add = parser.add_argument_group("add or remove tools").add_argument
    add("--tools", action="append", metavar="FILE.py", help="add the file's @tool functions")
    add("--mcp", metavar="FILE.json", help="add the tools of the file's MCP servers")
    add("--without", action="append", metavar="TOOL", help="disable a tool")

    add = parser.add_argument_group("schedule, parallelize and get notified").add_argument
    add("--parallel", type=int, metavar="N", help="tasks to run at once (default: 1)")
    add("--executor", choices=("local", "slurm", "pbs", "lsf"), help="where commands run")
    add("--every", metavar="SCHEDULE", help="repeat: 6h, a cron expression, or off")
    add("--no-wait", action="store_true", help="do what is ready, then exit 75")
    add("--notify", metavar="URL", help="report pauses, failures and completion through Apprise")

    add = parser.add_argument_group("run many agents with workers").add_argument
    add("--queue", action="store_true", help="with --goal, --plan or --resume: queue for a worker")
    add("--worker", action="store_const", const=True, help="run every ready agent in --dir")
    add("--concurrency", type=int, metavar="N", help="agents per worker at once (default: 10)")
    add("--temporal", metavar="HOST:PORT", help="schedule across machines with Temporal; or off")

    add = parser.add_argument_group("chat and manage a user's memory").add_argument
    add("--chat", action="store_const", const=True, help="chat, with long-term memory")
    add("--user", metavar="NAME", help="whose agent or chat it is (default: the login name)")
    add("--timeout", type=float, metavar="SECONDS", help="with --chat: time limit per turn")
    add("--semantic", action=argparse.BooleanOptionalAction, help="rerank memory search results")
    add("--memory", action="store_const", const=True, help="show what is remembered, with dates")
    add("--forget", metavar="TEXT", nargs="?", const=True, help="forget this text, or everything")

    add = parser.add_argument_group("rerun, fork or delete agents").add_argument
    add(
        "--redo",
        nargs=2,
        metavar=("ID", "GLOB"),
        help="reset these tasks, or @stale or @failed, and their dependants",
    )
    add("--fork", metavar="ID", help="make a new agent from this one; --id names it")
    add("--with-files", action="store_true", help="with --fork: write its files into --workspace")
    add("--delete", metavar="ID", help="delete an agent's records")
    add("--prune", action="store_const", const=True, help="delete the completed agents")

    add = parser.add_argument_group("store and back up checkpoints").add_argument
    add("--dir", help="checkpoint directory (default: STAYER_DIR, or ./checkpoints)")
    add("--keep", type=int, metavar="N", help="checkpoint backups to keep (default: 5)")
    add("--mirror", metavar="URL", help="keep a copy in s3://, gs://, az:// or a folder; or off")
    add("--mirror-files", action=argparse.BooleanOptionalAction, help="mirror the workspace too")
    return parser


def _requests(text: str) -> int | set[int]:
    from agent.state.questions import from_ranges  # which --help should not wait for

    try:
        return int(text) if text.isdecimal() else from_ranges(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse(argv: list[str]) -> tuple[str, argparse.Namespace]:
    parser = build()
    args = parser.parse_args(argv)
    actions = [name for name in ACTIONS if getattr(args, name) is not None]
    if actions == ["goal", "plan"] or (not actions and args.id):
        actions = ["plan"]
    if not actions:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if len(actions) > 1:
        parser.error(f"one action per call: --{actions[0]} and --{actions[1]} do not go together")
    for name in (*ACTIONS, "dir", "mirror"):
        if isinstance(value := getattr(args, name), str) and not value.strip():
            parser.error(f"--{name} is empty")
    for name, fitting in GOES_WITH.items():
        if getattr(args, name) not in (None, False) and actions[0] not in fitting:
            parser.error(f"--{name.replace('_', '-')} goes with --{', --'.join(fitting)}")
    if args.tell and isinstance(args.request, set):
        parser.error("--tell answers one --request")
    if args.dry_run and args.mirror:
        parser.error("--dry-run looks at the local copy, and does not go with --mirror")
    if fault := _fault_with_workers(actions[0], args, parser):
        parser.error(fault)
    return actions[0], args


def _fault_with_workers(
    action: str, args: argparse.Namespace, parser: argparse.ArgumentParser
) -> str | None:
    if action == "worker":
        others = (name for name in vars(args) if name not in FOR_A_WORKER)
        if name := next((n for n in others if getattr(args, n) != parser.get_default(n)), None):
            return f"--{name.replace('_', '-')} does not go with --worker: give it with --queue"
    if args.queue and (args.no_wait or args.dry_run):
        return f"--queue does not go with --{'no-wait' if args.no_wait else 'dry-run'}"
    if action in RUNS and args.temporal not in (None, "off") and not args.queue:
        return "--temporal needs --queue"
    if args.mirror and not args.temporal and action not in (*RUNS, "list"):
        return f"--mirror with --{action} needs --temporal"
    return None
