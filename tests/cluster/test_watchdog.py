"""The serving actor as a plain object, with no Ray."""

import psutil

from tests.support.programs import living, wait_for
from workers.serving.actor import ServerActor, Setting

# It prints its watchdog, itself, an orphan in another session, and a child with no environment.
SERVER = """echo $PPID; echo $$; (setsid sleep 600 & echo $!)
    env -i setsid sleep 600 & echo $!; wait"""


def test_a_killed_watchdog_leaves_nothing_of_its_server():
    actor, log = ServerActor(), []
    actor.start(["sh", "-c", SERVER], Setting(".", None, {}, {}, []))
    wait_for(lambda: log.extend(actor.poll().log) or len(log) == 4)
    watchdog, *server = [psutil.Process(int(line)) for line in log]
    try:
        watchdog.kill()
        wait_for(lambda: actor.poll(0.1).ended)
        assert actor.poll().exit_status is None
        wait_for(lambda: not living(server), 30)
    finally:
        for process in living(server):
            process.kill()


def test_a_server_that_is_killed_itself_gives_its_signal():
    actor = ServerActor()
    actor.start(["sh", "-c", "kill -9 $$"], Setting(".", None, {}, {}, []))
    wait_for(lambda: actor.poll(0.1).ended)
    assert actor.poll().exit_status == -9
