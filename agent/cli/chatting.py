"""--chat: on a terminal with line editing and streamed replies, or piped, one turn a line."""

import asyncio
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress

from agent.api.agent import Agent
from agent.chat.agents import NAMED, progress_of
from agent.cli.lines import Reader, piped_lines, typed_lines
from agent.cli.signals import Signals
from agent.cli.terminal import Terminal
from agent.cli.text import command, keywords_for, print_json
from agent.errors import Pause, UsageError
from agent.memory.history import USER
from agent.memory.notes import Notes
from agent.state.clean import one_line, printable
from agent.state.durations import format_duration
from agent.state.words import counted


class Chat:
    def __init__(self, args: Namespace) -> None:
        self._args, self._errors = args, Terminal(sys.stderr)
        self._is_typed = sys.stdin.isatty() and sys.stdout.isatty()
        self._out = self._errors if args.json else Terminal(sys.stdout)
        self._held: list[str] | None = None  # notices, while the person is typing
        self._conversation = Agent(**keywords_for(Agent, args))._conversation(self._announce)

    def run(self, signals: Signals) -> int:
        with asyncio.Runner() as runner:
            loop, stops = runner.get_loop(), list[int]()
            talk = loop.create_task(self._talk())

            def stop(number: int) -> None:
                stops.append(number)
                with suppress(RuntimeError):  # the loop has ended
                    loop.call_soon_threadsafe(talk.cancel)

            signals.hand_to(stop)
            with suppress(asyncio.CancelledError):
                if loop.run_until_complete(talk):
                    return 0
        self._errors.say("\nSaved. Continue with: ", (self._command("--chat"), "bold"))
        return 128 + next(iter(stops), signal.SIGINT)

    async def _talk(self) -> bool:
        """Whether it went on to the end of input."""
        notes = self._conversation.store.notes()
        self._greet(notes)
        typed = [turn.text for turn in notes.recent if turn.speaker == USER]
        read = typed_lines(typed) if self._is_typed else piped_lines
        try:
            line = await read()
            while line is not None:
                answered = bool(line.strip()) and await self._answer(line)
                line = await self._reflect_and_read(read) if answered else await read()
        except KeyboardInterrupt:  # at the prompt it is a key, and no signal
            return False
        finally:
            await self._conversation.close()
        return True

    async def _reflect_and_read(self, read: Reader) -> str | None:
        if not self._is_typed:
            await self._conversation.reflect()
            return await read()
        reflecting, self._held = asyncio.create_task(self._conversation.reflect()), []
        try:
            line = await read()
            # A line that was typed must not wait, unsaved, for a slow model.
            if reflecting.done() or line is None:
                await reflecting
        finally:
            reflecting.cancel()
            held, self._held = self._held or [], None
        for notice in held:
            self._announce(notice)
        return line

    async def _answer(self, line: str) -> bool:
        shown: list[str] = []

        def show(piece: str) -> None:
            if piece := piece if shown else piece.lstrip():
                shown.append(piece)
                print(printable(piece), end="", flush=True)

        streams = self._is_typed and not self._args.json
        try:
            reply = await self._conversation.reply(line, show if streams else None)
        except (Pause, UsageError) as trouble:
            if not self._is_typed:
                raise
            self._announce(str(trouble))
            return False
        streamed = "".join(shown).rstrip()
        if self._args.json:
            print_json({"reply": reply}, indent=None)
        elif reply.startswith(streamed):
            self._out.say(reply.removeprefix(streamed), "\n" * self._is_typed)
        else:  # the stream broke, and the model was asked again
            self._out.say(f"\n{reply}\n")
        return True

    def _greet(self, notes: Notes) -> None:
        choice, user = self._conversation.choice, self._conversation.store.user
        model = f"{choice.connection.provider}, {choice.connection.model}"
        if choice.connection.provider == "mock":
            model = "mock, which is no language model and only quotes what it remembers"
        self._errors.say(("Provider  ", "bold"), f"{model} ({choice.why})")
        if notes.recent:
            away = format_duration(time.time() - notes.recent[-1].at.timestamp())
            self._out.say(f"Hello again, {user}. We last spoke {away} ago.")
        elif notes.learnt:
            self._out.say(f"Hello again, {user}.")
        else:
            self._out.say(f"Hello, {user}. I have no earlier context, so we start afresh.")
        if withheld := notes.withheld.get(choice.connection.base_url):
            count = counted(len(withheld), "remembered text")
            self._announce(
                f"Prompts leave out {count} that this provider's content filter refused."
            )
        unfinished = self._conversation.work().unfinished
        for agent in unfinished[:NAMED]:
            goal = one_line(agent.goal, 100)
            self._out.say(f"Your agent {agent.id} is unfinished ({progress_of(agent)}): {goal}")
        if unfinished:
            more = command(self._args, "--list")
            self._errors.say(
                (f"{more} shows all {len(unfinished)}; --resume ID continues one.", "dim")
            )

    def _announce(self, text: str) -> None:
        if self._held is None:
            self._errors.say((text, "yellow"))
        else:
            self._held.append(text)

    def _command(self, action: str) -> str:
        user = ("--user", self._args.user) if self._args.user else ()
        return command(self._args, action, *user)
