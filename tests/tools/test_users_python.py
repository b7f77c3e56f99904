"""A tools file behaves as a script does, and what it starts or prints cannot harm the runner."""

import asyncio
import json
import signal
import subprocess
from textwrap import dedent

import psutil
import pytest
from lab import until
from scripted import call, done

from agent import Agent, UsageError

HEAD = """
import atexit, ctypes, multiprocessing, os, subprocess, sys, threading, time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from agent import tool

def note(text):
    with open("ledger", "a") as ledger:
        ledger.write(f"{text}\\n")

def block(_=None):
    note(os.getpid())
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "released"
"""
METHODS = ["fork", "forkserver", "spawn"]


@pytest.fixture
def start(lab, server):
    """Start a run whose model calls `work`, and then completes."""

    def start(source, *flags, name="tools.py", task=None, **options):
        lab.plan({"id": "t", "description": "Do it", **(task or {})})
        lab.write(name, HEAD + dedent(source))
        server.will(call("work"), done("r"))
        flags = ("--id", "a", "--plan", "plan.json", "--tools", name, *flags)
        return lab.start(*flags, true_start=True, **options)

    return start


def has_ended(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


NOISY = """
def noise(when):
    print(f"print {when}")
    sys.__stdout__.write(f"original {when}\\n")
    sys.stdout.buffer.write(f"buffer {when}\\n".encode())
    os.write(1, f"descriptor {when}\\n".encode())
    os.system(f"echo child {when}")
    ctypes.CDLL(None).printf(f"printf {when}\\n".encode())

noise("import")
atexit.register(noise, "exit")

@tool
def work():
    noise("call")
    sys.stdout.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--json"], []])
def test_all_that_a_tool_prints_goes_to_stderr(start, flags):
    ran = start(NOISY, *flags).finish()
    assert ran.json["result"] == "r" if flags else ran.out.startswith("Answer\n")
    for how in ("print", "original", "buffer", "descriptor", "child", "printf"):
        for when in ("import", "call", "exit"):
            assert f"{how} {when}" in ran.err and f"{how} {when}" not in ran.out


def test_a_stop_runs_atexit_and_flushes_what_c_has_buffered(lab, start):
    running = start(NOISY + "    block()", "--json")
    until(lab.ledger)
    running.signal(signal.SIGINT)
    until(lambda: "Stopping" in running.err)
    ran = running.signal(signal.SIGINT).finish()
    assert (ran.code, ran.json["status"]) == (130, "interrupted")
    assert "printf call" in ran.err and "printf exit" in ran.err


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["tools.py", "my lab/random.py", "tools.v2"])
def test_pools_run_the_files_functions_and_classes(server, start, method, name):
    source = f"""
        @dataclass
        class Sample:
            mass: int

        def double(sample):
            print("in a worker", flush=True)  # a pool kills its workers
            return Sample(sample.mass * 2)

        @tool
        def work():
            context = multiprocessing.get_context("{method}")
            with context.Pool(2) as pool:
                [first] = pool.map(double, [Sample(1)])
                pool.apply_async(block)  # leaving the block must end this worker
            with ProcessPoolExecutor(1, context) as executor:
                return executor.submit(double, first).result() == Sample(4)
    """
    ran = start(source, "--json", name=name).finish()
    assert (ran.code, ran.json["result"], server.requests[1].results) == (0, "r", ["true"])
    assert ran.err.count("in a worker") == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_forked_child_dies_of_a_signal_however_soon_it_comes(server, start, name):
    source = f"""
        @tool
        def work():
            codes = set()
            for _ in range(20):
                child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1])
                child.start()
                os.kill(child.pid, {getattr(signal, name)})
                child.join()
                codes.add(child.exitcode)
            return list(codes)
    """
    assert start(source).finish().code == 0
    assert server.requests[1].results == [f"[-{getattr(signal, name)}]"]


def test_sys_exit_ends_the_child_of_a_bare_fork(server, start):
    source = """
        @tool
        def work():
            if not (pid := os.fork()):
                sys.exit(7)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    """
    assert (start(source).finish().code, server.requests[1].results) == (0, ["7"])


POOLS = {"Pool": "context.Pool(1)", "executor": "ProcessPoolExecutor(1, context)"}
BLOCKED_POOL = """
    @tool
    def work():
        context = multiprocessing.get_context("{}")
        with {} as pool:
            return list(pool.map(block, [1]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("pool", POOLS)
def test_forked_workers_get_the_grace_after_ctrl_c(lab, start, pool):
    running = start(BLOCKED_POOL.format("fork", POOLS[pool]))
    until(lab.ledger)
    running.signal(signal.SIGINT)
    until(lambda: "Stopping" in running.err)
    lab.release()
    assert running.finish().code == 130
    assert lab.state()["transcript"][-1]["content"] == '["released"]'


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("how", ["Ctrl+C", "SIGTERM to the runner"])
def test_a_stop_leaves_no_worker_behind(lab, start, method, pool, how):
    running = start(BLOCKED_POOL.format(method, POOLS[pool]))
    until(lab.ledger)
    workers = [child.pid for child in psutil.Process(running.pid).children(recursive=True)]
    running.signal(signal.SIGINT) if how == "Ctrl+C" else running.terminate()
    assert running.wait(60) == (130 if how == "Ctrl+C" else 143)
    assert lab.state()["stop"]["status"] == "interrupted"
    until(lambda: all(map(has_ended, workers)))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_daemons_do_not_hold_up_the_exit(lab, start, method):
    source = f"""
        @tool
        def work():
            multiprocessing.get_context("{method}").Process(target=block, daemon=True).start()
            threading.Thread(target=time.sleep, args=[1000], daemon=True).start()
            while not os.path.exists("ledger"):
                time.sleep(0.02)
    """
    assert start(source).finish().code == 0
    assert has_ended(lab.ledger()[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["threading.Thread", "multiprocessing.Process"])
@pytest.mark.parametrize("stopped", [False, True])
def test_what_is_no_daemon_is_waited_for_until_a_signal(lab, start, kind, stopped):
    running = start(f"@tool\ndef work(): {kind}(target=block, daemon=False).start()")
    until(lambda: "Waiting for threads" in running.err)
    running.terminate() if stopped else lab.release()
    assert running.finish().code == (143 if stopped else 0)
    until(lambda: has_ended(lab.ledger()[0]))


@pytest.mark.slow
def test_a_call_that_timed_out_does_not_hold_up_the_exit(start):
    source = "@tool\ndef work(): ThreadPoolExecutor().submit(block).result()"
    ran = start(source, task={"timeout": 2}).finish()
    assert ran.code == 1 and "Exiting without waiting" in ran.err


def test_a_forked_child_does_not_keep_the_results_pipe_open(start):
    source = "@tool\ndef work(): os.fork() or (block(), os._exit(0))"
    running = start(source, "--json", stdout=subprocess.PIPE)
    assert json.loads(running.communicate(timeout=60)[0])["result"] == "r"


class Abort(BaseException):
    pass


ERRORS = {
    "SystemExit(3)": lambda: SystemExit(3),
    "KeyboardInterrupt": KeyboardInterrupt,
    "GeneratorExit": GeneratorExit,
    "Abort: no": lambda: Abort("no"),
    "CancelledError": asyncio.CancelledError,
    "StopIteration": StopIteration,
    "ValueError: a; Abort: b": lambda: BaseExceptionGroup("g", [ValueError("a"), Abort("b")]),
    "KeyError: 1": lambda: ExceptionGroup("g", [KeyError(1)]),
}


@pytest.mark.parametrize("entry", ["run", "arun"])
@pytest.mark.parametrize("said", ERRORS)
def test_whatever_a_tool_raises_goes_to_the_model(lab, server, entry, said):
    def plain():
        raise ERRORS[said]()

    async def awaited():
        plain()

    async def in_a_task():
        await asyncio.create_task(awaited())

    async def deeper():
        await asyncio.gather(asyncio.wait_for(in_a_task(), 60))

    async def in_a_group():
        async with asyncio.TaskGroup() as group:
            task = group.create_task(awaited())
        task.result()

    async def in_a_thread():
        await asyncio.to_thread(plain)

    def wrapped():
        return in_a_task()

    tools = [plain, awaited, in_a_task, deeper, in_a_group, wrapped]
    tools += [in_a_thread] * (said != "StopIteration")  # on which asyncio itself hangs
    server.will(*(call(tool.__name__) for tool in tools), done())
    agent = Agent(plan=lab.plan({"id": "t", "description": "Do it"}), tools=tools)
    outcome = agent.run() if entry == "run" else asyncio.run(agent.arun())
    results = server.requests[-1].results
    assert (outcome.status, len(results)) == ("completed", len(tools))
    assert all(result.startswith("Error: ") and said in result for result in results), results


def test_a_result_that_exits_while_it_is_read_is_an_error(lab, server):
    def lazy():
        yield 1
        raise SystemExit(3)

    server.will(call("lazy"), done())
    assert lab.run_task(lazy).status == "completed"
    assert "SystemExit(3)" in server.requests[1].last


def test_a_callback_that_exits_does_not_end_the_run(lab, server, caplog):
    async def later():
        asyncio.get_running_loop().call_soon(exit, 3)
        await asyncio.sleep(0)

    server.will(call("later"), done())
    assert lab.run_task(later).status == "completed"
    assert "tried to end the program" in caplog.text


@pytest.mark.parametrize("error", ["BaseException", "GeneratorExit", "KeyboardInterrupt"])
def test_whatever_the_file_raises_at_import_is_bad_input(lab, error):
    with pytest.raises(UsageError, match=f"bad.py, line 1: {error}"):
        lab.run("G", tools=lab.write("bad.py", f"raise {error}"))


def test_a_forked_worker_that_lives_on_does_not_hold_up_the_end_of_a_run(lab, server):
    source = """
        @tool
        def work():
            multiprocessing.get_context("fork").Process(target=block, daemon=True).start()
    """
    lab.write("tools.py", HEAD + dedent(source))
    lab.plan({"id": "c", "run": "true"}, {"id": "t", "description": "Do it"})
    server.will(call("work"), done())
    assert lab.start("--plan", "plan.json", "--tools", "tools.py").wait(30) == 0


def test_a_tools_file_has_no_package(lab, start):
    lab.write("helpers.py", "NAME = 'helper'")
    source = """
        try:
            from .helpers import NAME
        except ImportError:
            from helpers import NAME
        @tool
        def work(): note((NAME, bool(__package__)))
    """
    assert start(source).finish().code == 0 and lab.ledger() == ["('helper', False)"]


@pytest.mark.slow
def test_a_cut_off_call_that_has_ended_does_not_hurry_the_exit(lab, server, start):
    source = """
        def save():
            time.sleep(1)
            note("saved")
        @tool
        def work():
            if not os.path.exists("tried"):
                open("tried", "w").close()
                block()
            else:
                open("go", "w").close()
                time.sleep(0.2)
                multiprocessing.get_context("fork").Process(target=save).start()
    """
    server.will(call("work"))
    ran = start(source, task={"timeout": 2, "retries": 1}).finish()
    assert ran.code == 0 and lab.ledger()[-1] == "saved"
