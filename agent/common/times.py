"""Read schedules, deadlines, and lengths of time such as `90`, `1h30m` or `12:00:00`.

A schedule is a length of time, or a cron expression in local time.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field

_UNITS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d+(?:\.\d+)?"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}
_DEADLINES = "07:00, 8h or '2030-01-31 07:00'"
LONGEST_SHIFT = timedelta(hours=3)  # by daylight saving; as in cron, more is a correction


def parse_duration(text: str) -> float:
    text = text.strip().lower()
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    parts = _PART.findall(text[:100])
    if not parts or _PART.sub("", text[:100]) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError(
            f"{text[:40]!r} is not a length of time such as 90s, 1h30m, 2d or 12:00:00"
        )
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def parse_deadline(given: object, now: datetime) -> datetime:
    """Read a time of day, a length of time, or a date and time. Without a zone, it is local."""
    try:
        if isinstance(given, str):
            given = _read_deadline(given.strip(), now)
        deadline = now + given if isinstance(given, timedelta) else given
        if not isinstance(deadline, datetime):
            raise ValueError("it takes text, a datetime or a timedelta")
        deadline = deadline.astimezone(UTC)
        if deadline <= now:
            raise ValueError(f"{format_time(deadline)} is in the past")
    except OverflowError:
        raise ValueError("that is too far away") from None
    return deadline


def _read_deadline(text: str, now: datetime) -> datetime | timedelta:
    if re.fullmatch(r"[\d.]+|\d{4}-\d\d-\d\d", text):
        raise ValueError(f"{text[:40]!r} is ambiguous. Write it as {_DEADLINES}")
    for form in ("%H:%M", "%H:%M:%S", "%I%p", "%I:%M%p"):
        with suppress(ValueError):
            clock = datetime.strptime(text.replace(" ", ""), form).time()
            today = datetime.combine(now.astimezone().date(), clock)
            return today if today.astimezone() > now else today + timedelta(days=1)
    with suppress(ValueError):
        return datetime.fromisoformat(text)
    if ":" not in text:  # 36:00:00 would be a length, where 12:00:00 is noon
        with suppress(ValueError):
            return timedelta(seconds=parse_duration(text))
    raise ValueError(f"{text[:40]!r} is not a time such as {_DEADLINES}")


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S %Z}"


Duration = Annotated[
    float,
    BeforeValidator(lambda given: parse_duration(given) if isinstance(given, str) else given),
    Field(gt=0, le=1e13, allow_inf_nan=False),  # a timedelta holds little more
]


def next_cycle(every: str, anchor: datetime, after: datetime) -> datetime:
    """Return the next time that is due. An interval counts from `anchor`, so it does not drift."""
    if _is_cron(every):
        return _next_by_cron(_NAMED.get(every, every), after)
    interval = timedelta(seconds=parse_duration(every))
    return anchor + interval * ((after - anchor) // interval + 1)


def is_correction(every: str, set_back: timedelta) -> bool:
    """Return whether the clock went back so far that the schedule should follow it at once."""
    if set_back > LONGEST_SHIFT:
        return True
    return not _is_cron(every) and set_back.total_seconds() > parse_duration(every)


def check_schedule(every: str) -> str:
    sample = datetime(2027, 1, 1, tzinfo=UTC)
    try:
        next_cycle(every, sample, sample)
    except (ValueError, ArithmeticError, CronSimError, StopIteration) as error:
        cause = f" ({error})" if isinstance(error, CronSimError) else ""
        raise ValueError(
            f"{every!r} is neither a length of time such as 6h, nor a cron expression such as "
            f"'0 6 * * *'{cause}"
        ) from None
    return every


def _is_cron(every: str) -> bool:
    """Tell a cron expression from a length of time, which may have as many words."""
    try:
        parse_duration(every)
    except ValueError:
        return every in _NAMED or len(every.split()) >= 5
    return False


def _next_by_cron(expression: str, after: datetime) -> datetime:
    """Return the next time that a cron expression is due.

    When the clocks go back, an hour repeats. As in cron, a fixed time of day is then due once,
    while an expression with `*` for its minute or hour is due in both of those hours.
    """
    repeats = any(field.startswith("*") for field in expression.split()[-5:-3])
    local, later = after.astimezone(), (after + LONGEST_SHIFT).astimezone()
    fall = (local.utcoffset() or timedelta()) - (later.utcoffset() or timedelta())
    found = []
    for time in CronSim(expression, local.replace(tzinfo=None) - max(fall, timedelta())):
        first, second = sorted(time.replace(fold=fold).astimezone(UTC) for fold in (0, 1))
        if first.astimezone().replace(tzinfo=None) != time:  # the clocks skip it
            first = second
        found += [due for due in ((first, second) if repeats else (first,)) if due > after]
        if first > after:
            break
    return min(found)
