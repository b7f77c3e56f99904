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


def next_cycle(every: str, anchor: datetime, after: datetime) -> datetime:
    """The first time due after `after`. An interval counts from `anchor`, so it does not drift."""
    expression = _NAMED.get(every, every)
    if len(expression.split()) >= 5:
        times = CronSim(expression, after.astimezone().replace(tzinfo=None))
        # Where clocks go back, a later local time can be an earlier moment.
        return next(due for due in (time.astimezone(UTC) for time in times) if due > after)
    interval = timedelta(seconds=parse_duration(expression))
    return anchor + interval * (max(after - anchor, timedelta(0)) // interval + 1)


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
