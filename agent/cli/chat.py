"""--chat edits lines and streams replies on a terminal, or reads a turn from each piped line."""

import asyncio
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from agent import Agent
from agent.cli.process import Process, Signals, reserve_stdout
from agent.cli.progress import answer_on
from agent.cli.terminal import Terminal, command, keywords_for, print_json
from agent.common import threads
from agent.common.errors import Pause, UsageError
from agent.common.text import counted, one_line, printable
from agent.common.times import format_duration
from agent.state import events as ev
from agent.state.describe import describe, notice_in

AGENTS_NAMED = 5
MOST_LINE_BYTES = 1_000_000  # more than any turn that is accepted
Reader = Callable[[], Awaitable[str | None]]  # it gives None at the end of input
# A reader of our own: at exit, Python waits for the lock of sys.stdin, which a thread may hold.
_STDIN = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115


def main(args: Namespace, process: Process) -> int:
    Agent.serve_one_user()
    try:
        return _Chat(args).run(process.signals)
    finally:
        process.waits_for_tools = not (args.tools and Agent.has_abandoned_calls())


class _Chat:
    def __init__(self, args: Namespace) -> None:
        self._args, self._errors = args, Terminal(sys.stderr)
        self._is_typed = sys.stdin.isatty() and sys.stdout.isatty()
        # What a tool prints is no reply. A terminal's line editor needs stdout as it is.
        self._stdout = reserve_stdout() if args.tools and not self._is_typed else sys.stdout
        self._out, self._is_in_a_line = self._errors if args.json else Terminal(self._stdout), False
        ask = partial(answer_on, self._errors) if self._is_typed else None
        agent: Agent = Agent(**keywords_for(Agent, args), on_event=self._on_event, on_request=ask)
        self._conversation = agent.conversation()

    def run(self, signals: Signals) -> int:
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            talk = loop.create_task(self._talk())

            def stop(_signal: int) -> None:
                with suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(talk.cancel)

            signals.forward_to(stop)
            with suppress(asyncio.CancelledError):
                if loop.run_until_complete(talk):
                    return 0
        self._errors.say("\nSaved. Continue with: ", (self._command("--chat"), "bold"))
        return 128 + (signals.first or signal.SIGINT)

    async def _talk(self) -> bool:
        """Answer line after line, and return whether the end of input was reached."""
        async with self._conversation:
            self._greet(known := self._conversation.show())
            typed = [turn["text"] for turn in known["recent"] if turn["speaker"] == "user"]
            read = _typed_lines(typed) if self._is_typed else _read_piped_line
            try:
                line = await read()
                while line is not None:
                    answered = bool(line.strip()) and await self._answer(line)
                    line = await self._update_memory_and_read(read) if answered else await read()
            except KeyboardInterrupt:  # at the prompt it is a key, and no signal
                return False
        return True

    async def _update_memory_and_read(self, read: Reader) -> str | None:
        if not self._is_typed:
            await self._conversation.update_memory()
            return await read()
        updating = asyncio.create_task(self._conversation.update_memory())
        with self._errors.held():
            try:
                line = await read()
                # A line that was typed must not wait, unsaved, for a slow model.
                if updating.done() or line is None:
                    await updating
            finally:
                updating.cancel()
        return line

    async def _answer(self, line: str) -> bool:
        streams, timeout = self._is_typed and not self._args.json, self._args.timeout
        try:
            reply = await self._conversation.reply(
                line, self._show if streams else None, timeout=timeout
            )
        except (Pause, UsageError) as error:
            self._end_line()
            if not self._is_typed:
                raise self._with_advice(error) from None
            self._announce(str(error))
            return False
        if self._args.json:
            print_json({"reply": reply}, indent=None, file=self._stdout)
        else:
            self._out.say("\n" if streams else reply)
        self._is_in_a_line = False
        return True

    def _show(self, piece: str) -> None:
        piece, self._is_in_a_line = piece if self._is_in_a_line else piece.lstrip("\n"), True
        print(printable(piece), end="", flush=True, file=self._stdout)

    def _end_line(self) -> None:
        if self._is_in_a_line:
            self._is_in_a_line = False
            print(flush=True, file=self._stdout)

    def _with_advice(self, error: Exception) -> Exception:
        if not (isinstance(error, Pause) and error.requests):
            return error
        lines = [str(error)]
        for request in error.requests:
            which = (self._args.id or "chat", "--request", str(request["number"]))
            if len(error.requests) > 1:
                lines.append(f"{request['number']}: {one_line(request['question'], 200)}")
            lines.append(f"  Yes: {self._command('--approve', *which)}")
            lines.append(f"  No:  {self._command('--deny', *which)}")
        return Pause(error.reason, "\n".join([*lines, "Then send the same line again."]))

    def _on_event(self, event: ev.Event) -> None:
        if isinstance(event, ev.Replied | ev.CallFinished | ev.CutOff):
            for remark in describe(event):
                self._announce(f"  {remark.brief}", remark.style)
        elif notice := notice_in(event):
            self._announce(notice)

    def _greet(self, known: dict[str, Any]) -> None:
        user, unfinished = known["user"], known["unfinished"]
        model = f"{known['provider']}, {known['model']}"
        if known["provider"] == "mock":
            model = "mock, which is no language model and only quotes what it remembers"
        self._errors.field("Provider", f"{model} ({known['why']})")
        if known["recent"]:
            away = format_duration(time.time() - known["recent"][-1]["at"].timestamp())
            self._out.say(f"Hello again, {user}. We last spoke {away} ago.")
        elif known["facts"] or known["summary"]:
            self._out.say(f"Hello again, {user}.")
        else:
            self._out.say(f"Hello, {user}. I have no earlier context, so we start afresh.")
        if known["withheld"]:
            count = counted(known["withheld"], "remembered text")
            self._announce(
                f"Prompts leave out {count} that this provider's content filter refused."
            )
        if turn := known["unfinished_turn"]:
            self._announce(
                f"This turn is unfinished: {one_line(turn, 200)}\n"
                "Send it again to continue it. Any other message ends it."
            )
        for agent in unfinished[:AGENTS_NAMED]:
            done = f"{agent['status']}, {agent['tasks_done']} of {agent['tasks_total']} tasks done"
            goal = one_line(agent["goal"], 100)
            self._out.say(f"Your agent {agent['id']} is unfinished ({done}): {goal}")
        if unfinished:
            more = command(self._args, "--list")
            self._errors.say(
                (f"{more} shows all {len(unfinished)}; --resume ID continues one.", "dim")
            )

    def _announce(self, text: str, style: str = "yellow") -> None:
        self._end_line()
        self._errors.say((text, style))

    def _command(self, *words: str) -> str:
        user = ("--user", self._args.user) if self._args.user else ()
        return command(self._args, *words, *user)


def _typed_lines(earlier: Sequence[str]) -> Reader:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import InMemoryHistory

    # Not a history file, which --forget would have to know of.
    session = PromptSession[str]("you> ", history=InMemoryHistory(list(map(printable, earlier))))

    async def read() -> str | None:
        try:
            return await session.prompt_async(handle_sigint=False)
        except EOFError:
            return None

    return read


async def _read_piped_line() -> str | None:
    # It is read as bytes, so that a bad line does not fail earlier ones.
    data = await threads.run(partial(_STDIN.readline, MOST_LINE_BYTES + 1))
    if len(data) > MOST_LINE_BYTES:
        raise UsageError("A turn is over the limit: its line is longer than 1 MB.")
    with suppress(UnicodeError):
        if "\0" not in (line := data.decode("utf-8-sig")):
            return line.rstrip("\r\n") if data else None
    raise UsageError("The input is not UTF-8 text. Save it as UTF-8.")
