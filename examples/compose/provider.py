"""The payment provider of examples/agents as a server, on a given port. Its log is its ledger."""

import json
import sys
from http.server import HTTPServer

from local_shop import Provider, ledger


class LoggingProvider(Provider):
    def do_POST(self) -> None:
        super().do_POST()
        print("Paid:", json.dumps(ledger[-1]), flush=True)


HTTPServer(("127.0.0.1", int(sys.argv[1])), LoggingProvider).serve_forever()
