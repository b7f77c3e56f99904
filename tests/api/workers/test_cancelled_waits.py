"""A cancellation leaves no waiter counted, and is never lost."""

import asyncio
import threading

import pytest
from internals import SUSPECT_CRASHES, Quarantine, StopRequest, threads


def test_a_cancelled_suspect_is_no_longer_waiting():
    async def main():
        quarantine = Quarantine()
        async with quarantine.admitted(0, StopRequest()):
            entering = quarantine.admitted(SUSPECT_CRASHES, StopRequest()).__aenter__()
            suspect = asyncio.create_task(entering)
            await asyncio.sleep(0)
            assert quarantine.is_waited_for
            suspect.cancel()
            await asyncio.wait([suspect])
            assert not quarantine.is_waited_for

    asyncio.run(main())


def test_a_cancellation_outlasts_two_results_in_a_row():
    results, cancelled = [], threading.Event()

    async def work():
        results.append(await threads.run_to_end(cancelled.wait, keep_result=True))
        results.append(await threads.run_to_end(lambda: "second", keep_result=True))
        await asyncio.sleep(1)

    async def main():
        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        task.cancel()
        cancelled.set()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert results == [True, "second"]
