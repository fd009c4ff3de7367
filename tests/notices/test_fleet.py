"""Notices on real Redis and Kafka, through SIGKILL, judged by the receiver's own log."""

import signal

import redis

from tests.support.sidecars import Fleet
from tests.support.sidecars_topics import event


def test_each_need_is_told_once_whichever_sidecar_dies(
    kafka, redis_url, namespace, tmp_path, receiver
):
    def propose(*refs):
        fleet.topics.send([event("desk.job", {"ref": it, "customer": it}) for it in refs])

    def told(count):
        fleet.until(lambda: len(receiver.taken) >= count, f"{count} notices")

    (key := tmp_path / "key").write_text("ab" * 32)
    settings = {"handlers": "tests.notices.desk", "notify": {"on-call": receiver.signed}}
    settings |= {"durability": "journal", "data_key_file": key, "max_skew": 5}
    with Fleet(kafka, redis_url, namespace, tmp_path, **settings) as fleet:
        worker = fleet.start(roles="consumer,worker")
        propose("A", "B", "C")
        fleet.until(lambda: worker.log.count('"event":"unknown"') == 3, "three unknowns")
        receiver.answer = receiver.hang
        for phase in ("collecting", "posting"):
            victim = fleet.spawn(
                roles="relay", module="tests.notices.dying", env={"DIE_AFTER": phase}
            )
            assert victim.wait() == -signal.SIGKILL

        # The third dies with the second message of the three in flight.
        receiver.answer = lambda request: receiver.hang(request) if receiver.taken else 200
        victim = fleet.spawn(roles="relay")
        told(1)
        first = receiver.taken[0][0]["webhook-id"]
        fleet.until(lambda: receiver.requests[-1][0]["webhook-id"] != first, "the second")
        victim.kill()
        in_flight = receiver.requests[-1][0]["webhook-id"]
        receiver.answer = lambda _: 200
        with redis.Redis.from_url(redis_url) as client:
            client.delete(*client.keys(f"*{namespace}*"))  # The journal has to bring it all back.
        fleet.start_several(2, roles="relay")
        told(3)
        assert receiver.taken[1][0]["webhook-id"] == in_flight

        id = next(it["action"]["id"] for _, it in receiver.notices if it["action"]["key"] == "A")
        done = fleet.command("resolve", id, "--unverifiable", "--why", "nobody knows")
        assert done.returncode == 0, done.stderr
        told(4)
        needed = [("needed", it, "unknown") for it in "ABC"]
        assert sorted(receiver.brief) == [*needed, ("over", "A", "unknown")]
        fleet.receipts(1)
        assert {it["data"]["action"]["type"] for it in fleet.topics.events} == {"desk.job"}


def test_a_backlog_survives_a_move_to_a_cluster(
    kafka, redis_url, redis_cluster, namespace, tmp_path, receiver, listen
):
    def propose(*refs):
        for ref in refs:  # The witness shows that each has had a round of its own.
            fleet.topics.send([event("desk.job", {"ref": ref, "customer": ref})])
            fleet.until(lambda ref=ref: ("needed", ref, "unknown") in witness.brief, ref)

    witness = listen()
    settings = {"handlers": "tests.notices.desk", "durability": "journal", "max_skew": 5}
    settings["notify"] = {"on-call": receiver.signed, "witness": witness.signed}
    receiver.answer = lambda _: 503
    with Fleet(kafka, redis_url, namespace, tmp_path, **settings) as fleet:
        sidecar = fleet.start()
        propose("A", "B", "C")
        sidecar.terminate()
        sidecar.wait()
        fleet.settings["redis"] = redis_cluster.url
        done = fleet.command("migrate", "--to", "journal", "--from-redis", redis_url)
        assert done.returncode == 0, done.stderr
        fleet.start_several(2)
        propose("D")
        receiver.answer = lambda _: 200
        fleet.until(lambda: len(receiver.taken) >= 4, "four notices")
    assert receiver.brief == witness.brief == [("needed", it, "unknown") for it in "ABCD"]
