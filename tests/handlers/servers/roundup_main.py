"""Roundup's classic tracker on 127.0.0.1: python roundup_main.py PORT PUBLIC_URL."""

import io
import sqlite3
import sys
import threading
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

from roundup import configuration, init, instance, password
from roundup.cgi.wsgi_handler import RequestDispatcher

_connect = sqlite3.connect


def connect_without_disk_waits(*arguments, **options):
    connection = _connect(*arguments, **options)
    connection.execute("pragma synchronous = off")
    return connection


sqlite3.connect = connect_without_disk_waits
home = Path("tracker").resolve()
init.install(str(home), str(Path(sys.prefix, "share/roundup/templates/classic")))
(home / "detectors/nosyreaction.py").unlink()
(home / "html/classhelper.js").write_text("")  # A pop-up helper, at four requests a page.
config = configuration.CoreConfig()
for name, value in {
    "TRACKER_HOME": str(home),
    "TRACKER_WEB": f"{sys.argv[2]}/",
    "RDBMS_BACKEND": "sqlite",
    "MAIL_DOMAIN": "example.com",
    "MAIL_HOST": "127.0.0.1",
    "MAIL_DEBUG": str(home / "mail.txt"),  # Mail goes to this file, and to no server.
    "PASSWORD_PBKDF2_DEFAULT_ROUNDS": 1000,
    "WEB_LOGIN_ATTEMPTS_MIN": 0,
}.items():
    config[name] = value
config.save(str(home / "config.ini"))

tracker = instance.open(str(home))
tracker.init(password.Password("admin-password", config=config))
db = tracker.open("admin")
for user in ("sales", "support"):
    db.user.create(
        username=user, password=password.Password(f"{user}-password", config=config), roles="User"
    )
db.commit()
db.close()

dispatch, turn = RequestDispatcher(str(home)), threading.Lock()


def one_at_a_time(environ, start_response):
    # A drill counts while a send is paused half way, so a body must not be awaited in the turn.
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    environ["wsgi.input"] = io.BytesIO(body)
    with turn:
        return dispatch(environ, start_response)


class Server(ThreadingMixIn, WSGIServer):
    """A browser opens connections that it leaves idle, so each needs a thread."""


make_server("127.0.0.1", int(sys.argv[1]), one_at_a_time, Server).serve_forever()
