"""A --stop that came through a mirror has nobody behind it to try again, so no run may lose it."""

import errno

from internals import AgentPaths, Backends, Disk, Inbox
from internals import events as ev

from agent import Agent, Worker


def send_stop(lab):
    Inbox(AgentPaths(lab.dir, "a"), Disk()).send(ev.StopAsked(holder=ev.ANY_WORKER))


def assert_a_worker_leaves_it_stopped(monkeypatch, disk):
    monkeypatch.setattr(Agent, "_backends", Backends(disk))
    Worker(no_wait=True).run()
    shown = Agent(resume="a").show()
    assert disk.struck and (shown["reason"], shown["left_to_workers"]) == ("stopped", False)


def test_it_holds_if_the_disk_is_full_for_the_last_checkpoint(lab, monkeypatch):
    class FullOnce(Disk):
        struck = False

        def replace(self, path, chunks, **options):
            data = b"".join(chunks)
            if path.parent == lab.dir and b'"interrupted"' in data and not self.struck:
                self.struck = True
                raise OSError(errno.ENOSPC, "No space left on device", str(path))
            super().replace(path, [data], **options)

    Agent(id="a", plan=lab.plan({"run": "echo ran >> ledger"})).submit()
    send_stop(lab)
    assert_a_worker_leaves_it_stopped(monkeypatch, FullOnce())
    assert not lab.ledger()


def test_it_holds_if_it_comes_as_a_cycle_fails(lab, monkeypatch):
    class StopsAfterTheTask(Disk):
        struck = False

        def write(self, descriptor, data):
            super().write(descriptor, data)
            if b'"task_finished"' in data and not self.struck:
                self.struck = True
                send_stop(lab)

    Agent(id="a", plan=lab.plan({"run": "exit 1"}), every="1d").submit()
    assert_a_worker_leaves_it_stopped(monkeypatch, StopsAfterTheTask())
