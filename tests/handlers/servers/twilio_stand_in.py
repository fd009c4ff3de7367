"""A stand-in for Twilio's Messages API, built from its documented behaviour. It is not Twilio.

Its callbacks are signed by Twilio's own library.
"""

from base64 import b64encode
from urllib.parse import parse_qsl, urlencode, urlsplit

from twilio.request_validator import RequestValidator

from onceward import Incoming
from tests.handlers.servers.running import Scripted

ACCOUNT, TOKEN = "AC" + "0" * 32, "stand-in-auth-token"
NO_SUCH_NUMBER = "+15005550001"


class TwilioStandIn(Scripted):
    def __init__(self):
        super().__init__(self._create)
        self.messages = []

    def _create(self, request):
        credentials = b64encode(f"{ACCOUNT}:{TOKEN}".encode()).decode()
        if request.headers.get("authorization") != f"Basic {credentials}":
            return 401, {"code": 20003, "message": "not authenticated"}
        path = f"/2010-04-01/Accounts/{ACCOUNT}/Messages"
        for message in self.messages:
            if (request.method, request.path) == ("GET", f"{path}/{message['sid']}.json"):
                return 200, {"sid": message["sid"], "status": message["status"], "error_code": None}
        if request.path != f"{path}.json":
            return 404, {"code": 20404, "message": "not found"}
        pairs = parse_qsl(request.body.decode())
        if ("To", NO_SUCH_NUMBER) in pairs:
            return 400, {"code": 21211, "message": "no such number"}
        sid = f"SM{len(self.messages):032x}"
        self.messages.append({"sid": sid, "status": "queued", "pairs": pairs, **dict(pairs)})
        return 201, {"sid": sid, "status": "queued"}

    def callback(self, key, status="delivered", token=TOKEN, signs_overrides=False):
        """The status callback for the latest message under an external key, if there is one."""
        for message in reversed(self.messages):
            if key in (url := message["StatusCallback"]):
                form = {"MessageSid": message["sid"], "MessageStatus": status, "To": message["To"]}
                form |= {"AccountSid": ACCOUNT, "ErrorCode": "30008" if status == "failed" else ""}
                signed = url if signs_overrides else url.partition("#")[0]
                signature = RequestValidator(token).compute_signature(signed, form)
                headers = {"x-twilio-signature": signature}
                return Incoming(urlsplit(url).query, headers, urlencode(form).encode())
        return None
