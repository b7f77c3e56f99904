"""When cycles are due: every so long, or by a cron expression in local time."""

from datetime import UTC, datetime, timedelta

from cronsim import CronSim, CronSimError

from agent.state.durations import parse_duration

_NAMED = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
}
LONGEST_SHIFT = timedelta(hours=3)  # by daylight saving; as in cron, more is a correction


def next_cycle(every: str, anchor: datetime, after: datetime) -> datetime:
    """The first time due after `after`. An interval counts from `anchor`, so it does not drift."""
    expression = _NAMED.get(every, every)
    if _is_cron(every):
        return _next_by_cron(expression, after)
    interval = timedelta(seconds=parse_duration(expression))
    return anchor + interval * ((after - anchor) // interval + 1)


def is_correction(every: str, set_back: timedelta) -> bool:
    """Whether a schedule follows a clock that was set back so far, or lets it catch up."""
    seconds = set_back.total_seconds()
    return seconds > LONGEST_SHIFT.total_seconds() or (
        not _is_cron(every) and seconds > parse_duration(every)
    )


def _is_cron(every: str) -> bool:
    """Tell a cron expression from a length of time, which may have as many words."""
    try:
        parse_duration(every)
    except ValueError:
        return every in _NAMED or len(every.split()) >= 5
    return False


def _next_by_cron(expression: str, after: datetime) -> datetime:
    """As in cron, a fixed time of day is due once in an hour that repeats, and `*` in both."""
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
