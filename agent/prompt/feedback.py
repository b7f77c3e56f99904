"""What Stayer itself tells the model during a task."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from agent.state import directions
from agent.state.durations import format_duration, format_time
from agent.state.model import Request

# As a call's result.
UNKNOWN = (
    "outcome unknown: {} was cut off, and may or may not have taken effect. "
    "It was not run again. Find out what it did before you repeat it."
)
TIMED_OUT = f"{UNKNOWN} It timed out, and may still be running."
PARTLY_DONE = "outcome unknown: it did not finish, and may have done any part of its work."
NOT_UTF8 = "[\ufffd stands for bytes that are not UTF-8. Pipe the output through iconv or cat -v.]"
STARTED = (
    "Started {}\n"
    "It runs in the background, and is ended when this task ends. check_command gives its output, "
    "and can wait for it."
)
NOT_COMPLETE = (
    "The task has not ended, since this call came after mark_task_complete and did not succeed. "
    "Deal with that, then end the task again."
)
OUT_OF_TIME = "Error: the task has timed out, so this call was not made."
TURN_HAS_ENDED = "Error: this call was not made, since the user sent another message first."
UNUSABLE_CALL = "Error: {}, so the tool was not run. Call it again."
BAD_ARGUMENTS = "Error: bad arguments for {}: {}"
UNREADABLE_ARGUMENTS = "Error: the arguments could not be read ({!r}). Call it again."
NO_VISION = "This model cannot see images. Use a command to get at what the image shows."
IMAGE_REFUSED = "The server refused the request with this image, so you have not seen it ({})."
IMAGE_REMOVED = "[The image is no longer shown. view_image shows it again.]"
IMAGE_LOST = "[The image is no longer shown: its stored file is missing.]"
ONLY_LOOKING = "Error: that call was not made. You are planning, and can call only {}."
LOOK_FILTERED = "[Left out, since a content filter refused the request. Plan without it.]"
NO_ROOM_TO_LOOK = "Error: there is no room for more results. Make the plan."

# After the output of a command in the sandbox.
SANDBOXED = "[It ran in the sandbox, which may be the cause. {} {}]"
NO_NETWORK = "The sandbox has no network, except to servers that were started in it."
READ_ONLY = (
    "Protected files, .git, Stayer's own folders and environment, and what is outside the "
    "workspace are read-only there."
)
ORIGINALS = (
    "So are the person's files that could not be restored afterwards, such as large ones, and "
    "folders full of those. Write new files elsewhere in the workspace."
)
HIDDEN = (
    "The sandbox hides .env files, credentials, the agent's state, other processes and system "
    "services, and it has its own /tmp."
)
ASK_FOR_OUTSIDE = "If the task needs it, call run_command with `outside`; the person must approve."
WIDEN_THE_SANDBOX = "The person can widen it with --network or --writable DIR."

# After a reply.
NO_CALL = (
    "That reply called no tool, so nothing happened. Call a tool. If the task is done, "
    "call mark_task_complete with its result."
)
TOO_LONG = f"Your reply was cut off at the length limit; be briefer. {NO_CALL}"
WRITTEN_AS_TEXT = (
    "You wrote a tool call as text. It did not run, and any result that you gave for it is not "
    "real. Make the call properly."
)
MALFORMED = (
    "The server could not parse your tool call, so nothing ran ({}). "
    "Make the call again, with valid JSON as its arguments."
)
FILTERED = (
    "The provider's content filter stopped your reply, and no call in it ran. Take a step that "
    "does not need that content, or call mark_task_failed."
)
REPEATING = (
    "Warning: you are repeating the same call and getting the same result. Use that result and "
    "take the next step, or end the task. If you are polling, call wait in between."
)
CHECK_FAILED = "The task is not complete. {}\nMend that, then call mark_task_complete again."
BAD_PLAN = "That plan cannot be used: {}. Reply with the corrected JSON alone."

# After a task.
CLOSED = "Background commands end with their task, and these did not succeed: {}."

# After damage to the journal.
STEPS_LOST = (
    "Some of your latest steps were lost from the record: outcome unknown. "
    "Check what has been done already before you do anything that must not happen twice."
)


def no_such_tool(name: str, tools: Iterable[str]) -> str:
    return f"Error: there is no tool {name}. The tools are: {', '.join(tools)}."


def answer(request: Request) -> str:
    said = request.reason or ("Yes." if request.approved else "No.")
    return f"The person {'answered' if request.approved else 'declined'}: {said}"


def denial(request: Request, tool: str) -> str:
    earlier = UNKNOWN.format(tool) if request.kind == "rerun" else ""
    return f"The person denied this call. {request.reason} {earlier}".strip()


def wait_is_over(lateness: str, now: datetime) -> str:
    return f"The wait is over{lateness}. It is {format_time(now)}."


def gap_note(away: timedelta, now: datetime) -> str:
    return (
        f"It is now {now.astimezone():%Y-%m-%d %H:%M %Z}. Your last step was "
        f"{format_duration(away.total_seconds())} ago, so what you saw before may be out of date."
    )


def notes_text(notes: Sequence[str], budget: int) -> str:
    return "\n\n".join(directions.as_notes(notes, budget))


def command_output(output: str) -> str:
    return f"{output.rstrip()}\n{NOT_UTF8}" if "\ufffd" in output else output
