"""Fail each write, sync and rename in turn, in each way, and then the recovery as well."""

import itertools
import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import get_args

import internals
import pytest
from faulty_disk import FULL, FULL_ONCE, KILL, POWER_CUT, TORN, FaultyDisk
from internals import SERVER, Journaled, Tool
from scenario import LIVES, Snapshot, Undoing, Working

STRUCK = {
    KILL: {"write", "sync", "rename"},
    TORN: {"write"},
    POWER_CUT: {"write", "sync", "rename"},
    FULL: {"write", "sync", "rename", "close"},
    FULL_ONCE: {"write"},
}
RECOVERY = 24  # operations: from taking over the journal to the end of the first checkpoint
SHARES = 2
MEMORY = Path("/dev/shm")


@pytest.fixture
def scratch(lab):
    """In memory if it can be, for speed: the faulty disk decides what lasts, not the real one."""
    with tempfile.TemporaryDirectory(dir=MEMORY if MEMORY.is_dir() else lab.root) as folder:
        yield Path(folder)


@pytest.fixture
def one_fork_server():
    """For all lives, since starting a Python would be a large part of each."""
    SERVER.clients.add("the sweep")
    yield
    SERVER.clients.remove("the sweep")
    SERVER.stop_if_unused()


@pytest.fixture
def live(scratch, one_fork_server, clock, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODEL", "never-reached")  # the scenario is its own model
    monkeypatch.setattr(internals.loop, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(internals.journal, "SEGMENT_BYTES", 12_000)  # so that segments roll
    declared, of = {}, Tool.of

    def declare_once(function, **flags):  # making its schema anew would take a fifth of a life
        if function.__code__ not in declared:
            declared[function.__code__] = of(function, **flags)
        return replace(declared[function.__code__], function=function)

    monkeypatch.setattr(Tool, "of", declare_once)

    snapshots = defaultdict(list)

    def live(life, *faults, disk=FaultyDisk, save=False):
        """From the latest turn that it has in common with a life that was saved."""
        shutil.rmtree(scratch / "life", ignore_errors=True)
        saved = snapshots[life, disk]
        if shared := [one for one in saved if one.life.disk.could_have_had(faults)]:
            scenario = max(shared, key=lambda one: len(one.life.disk.operations)).restore(faults)
        else:
            scenario = life(scratch / "life", disk(*faults), clock)

        def between_turns(scenario):
            if save and not scenario.has_a_command_running:
                saved.append(Snapshot(scenario, tempfile.mkdtemp(dir=scratch)))

        try:
            scenario.live(between_turns).assert_the_promises()
        except AssertionError as error:
            error.add_note(f"with the faults {faults}")
            raise
        return scenario

    return live


def points(live, life, how):
    operations = live(life, save=True).disk.operations
    return [n for n, operation in enumerate(operations) if operation in STRUCK[how]]


def test_the_lives_have_every_kind_of_event(live):
    kinds = {type(event) for life in LIVES for event in live(life).history()}
    for n in points(live, Undoing, KILL)[10:60:10]:  # one kind follows only a crash
        kinds |= set(map(type, live(Undoing, (KILL, n)).history()))
    assert kinds == set(get_args(get_args(Journaled)[0]))


@pytest.mark.parametrize(("how", "life"), list(zip(STRUCK, itertools.cycle(LIVES))))
def test_a_sample_of_the_sweep(live, how, life):
    every = points(live, life, how)
    for n in every[3 :: len(every) // 3]:
        assert live(life, (how, n), (POWER_CUT, n % RECOVERY)).disk.struck


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("how", STRUCK)
@pytest.mark.parametrize("life", LIVES)
def test_the_sweep(live, life, how, share):
    """Every other life has its recovery crashed too, at a place and in a way that both rotate."""
    again = zip(
        itertools.cycle([POWER_CUT, KILL, TORN, FULL, POWER_CUT]), itertools.cycle(range(RECOVERY))
    )
    for place, n in enumerate(points(live, life, how)[share::SHARES]):
        disk = live(life, (how, n), *([next(again)] if place % 2 else [])).disk
        assert disk.struck or n >= len(disk.operations)  # a race can make a life a little shorter


@pytest.mark.slow
@pytest.mark.parametrize("how", [KILL, TORN, POWER_CUT, FULL])
def test_each_operation_of_a_recovery(live, how):
    operations = live(Working).disk.operations
    appends = [
        n for n in range(len(operations)) if operations[n : n + 3] == ["write", "sync", "write"]
    ]
    for first in ((TORN, appends[2]), (KILL, appends[3] + 1)):  # half a record; an unsynced one
        live(Working, first, save=True)
        for n in range(RECOVERY):
            assert live(Working, first, (how, n)).disk.struck == 2


class Careless(FaultyDisk):
    first_skipped = None

    def skip(self):
        self.first_skipped = self.first_skipped or len(self.operations)


class NoFileSync(Careless):
    def sync(self, descriptor):
        record = self._open[descriptor].written.rsplit(b"\n", 2)[-2:][0]
        self.skip() if b'"call_started"' in record else super().sync(descriptor)


class NoFolderSync(Careless):
    def sync_folder(self, folder):
        self.skip() if folder.name == "journal" else super().sync_folder(folder)


class NoPackSync(Careless):
    def sync_folder(self, folder):
        self.skip() if folder.name == "jobs" else super().sync_folder(folder)


@pytest.mark.parametrize(
    "disk", [NoFileSync, NoFolderSync, pytest.param(NoPackSync, marks=pytest.mark.slow)]
)
def test_with_one_sync_removed_the_sweep_fails(live, disk):
    careless = live(Working, disk=disk, save=True).disk  # with the power on, nothing shows
    with pytest.raises(AssertionError):
        for n in range(careless.first_skipped, len(careless.operations)):
            live(Working, (POWER_CUT, n), disk=disk)


def test_a_snapshot_keeps_what_was_not_yet_synced(live):
    last_turn = live(Working, disk=NoFolderSync, save=True).disk.restarted_at
    with pytest.raises(AssertionError):
        live(Working, (POWER_CUT, last_turn), disk=NoFolderSync)
