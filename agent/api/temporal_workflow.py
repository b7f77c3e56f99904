"""One workflow for each agent: run it, wait for its time or a signal, and run it again.

Temporal stores what passes through here, so that is only the agent's id and numbers. The signal
carries nothing: a message is in the agent's inbox, and a signal that comes twice does no harm.
Running workflows are replayed on this code, so a change to their steps needs `workflow.patched`.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

NAME = "StayerAgent"
ACTIVITY = "run_agent"
SIGNAL = "wake"
HEARTBEAT_TIMEOUT = timedelta(seconds=20)
MOST_EVENTS = 1000  # in one history; Temporal ends a workflow at 51,200


@dataclass
class Schedule:
    id: str
    pacing: list[float] = field(default_factory=list)  # the activity's note to its next run
    wait_seconds: float | None = None  # None if only a person can make it go on


@workflow.defn(name=NAME)
class AgentWorkflow:
    def __init__(self) -> None:
        self._is_woken = False

    @workflow.signal(name=SIGNAL)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, schedule: Schedule) -> None:
        while not _is_history_long():
            self._is_woken = False
            schedule = await workflow.execute_activity(
                ACTIVITY,
                schedule,
                result_type=Schedule,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=HEARTBEAT_TIMEOUT,
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            )
            if schedule.wait_seconds is None and not self._is_woken:
                return  # the next signal starts it again
            if schedule.wait_seconds:
                with suppress(TimeoutError):
                    await workflow.wait_condition(
                        lambda: self._is_woken, timeout=schedule.wait_seconds
                    )
        workflow.continue_as_new(schedule)  # which begins with a run, so no signal is lost


def _is_history_long() -> bool:
    info = workflow.info()
    return info.is_continue_as_new_suggested() or info.get_current_history_length() > MOST_EVENTS
