"""What stands in for Amazon MSK: a listener that keeps each token, and AWS's own signer."""

import base64
import socketserver
import struct
import threading
from datetime import UTC, datetime
from unittest.mock import patch
from urllib.parse import parse_qsl, urlsplit

from botocore.auth import SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

SASL_HANDSHAKE, API_VERSIONS, SASL_AUTHENTICATE = 17, 18, 36
SASL_AUTHENTICATION_FAILED = 58
TLS_HANDSHAKE = b"\x16"
REFUSAL = "Access denied"


def string(text):
    return struct.pack(">h", len(text)) + text.encode()


class Doorman(socketserver.ThreadingTCPServer):
    """Speaks Kafka's protocol up to the client's token, which it adds to `tokens` and refuses."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Greeting)
        self.address, self.tokens, self.first_bytes = f"127.0.0.1:{self.server_address[1]}", [], []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Greeting(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.first_bytes.append(self.rfile.peek(1)[:1])
        # The length of a request starts with a zero, and a TLS record does not.
        while (length := self.rfile.read(4)).startswith(b"\0"):
            request = self.rfile.read(int.from_bytes(length))
            api, _, correlation, client_length = struct.unpack_from(">hhih", request)
            answer = struct.pack(">i", correlation) + self.answer(
                api, request[10 + client_length :]
            )
            self.wfile.write(struct.pack(">i", len(answer)) + answer)

    def answer(self, api, body):
        if api == API_VERSIONS:
            newest = {API_VERSIONS: 3, SASL_HANDSHAKE: 1, SASL_AUTHENTICATE: 0}
            ranges = b"".join(struct.pack(">hhhx", key, 0, last) for key, last in newest.items())
            return struct.pack(">hb", 0, len(newest) + 1) + ranges + struct.pack(">ix", 0)
        if api == SASL_HANDSHAKE:
            assert body == string("OAUTHBEARER")
            return struct.pack(">hi", 0, 1) + body
        assert api == SASL_AUTHENTICATE
        self.server.tokens.append(body[4:].split(b"\1")[1].decode().removeprefix("auth=Bearer "))
        return struct.pack(">h", SASL_AUTHENTICATION_FAILED) + string(REFUSAL) + bytes(4)


def parts(url):
    address = urlsplit(url)
    return address._replace(query="").geturl(), dict(parse_qsl(address.query))


def opened(token):
    """The address and the parameters of the URL in a token."""
    assert not set(token) & set("+/="), "a token is base64url with no padding"
    return parts(base64.urlsafe_b64decode(token + "==").decode())


def signed_at(token):
    return datetime.strptime(opened(token)[1]["X-Amz-Date"], "%Y%m%dT%H%M%SZ").replace(tzinfo=UTC)


def assert_signed(token, region, key, secret, session=None):
    """Signs as aws-msk-iam-sasl-signer does, at the token's time. Nothing is sent."""
    action = {"Action": "kafka-cluster:Connect"}
    request = AWSRequest("GET", f"https://kafka.{region}.amazonaws.com/", params=action)
    signer = SigV4QueryAuth(Credentials(key, secret, session), "kafka-cluster", region, 900)
    with patch("botocore.auth.get_current_datetime", return_value=signed_at(token)):
        signer.add_auth(request)
    address, parameters = opened(token)
    assert parameters.pop("User-Agent")
    assert (address, parameters) == parts(request.url)
