"""An identity provider, and a schema registry that asks for its tokens or for a certificate."""

import base64
import contextlib
import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from support.registry import AUTH, Handler, Registry

CLIENT_ID, CLIENT_SECRET = "memwal-client", "classified-client-secret"
ISSUER, AUDIENCE = "memwal-tests", "kafka"


def base64url(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def basic(credentials):
    return "Basic " + base64.b64encode(credentials.encode()).decode()


def tls_context(identity, asks_for_certificate=False):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(identity.certificate, identity.key)
    if asks_for_certificate:
        context.load_verify_locations(identity.authority)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


class Signer:
    """Signs JSON Web Tokens with a key of its own."""

    def __init__(self):
        self.key = rsa.generate_private_key(65537, 2048)

    def key_set(self):
        modulus = base64url(self.key.public_key().public_numbers().n.to_bytes(256))
        return {"keys": [{"kty": "RSA", "kid": "1", "alg": "RS256", "n": modulus, "e": "AQAB"}]}

    def sign(self, claims):
        parts = [{"alg": "RS256", "typ": "JWT", "kid": "1"}, claims]
        text = ".".join(base64url(json.dumps(part).encode()) for part in parts)
        signature = self.key.sign(text.encode(), padding.PKCS1v15(), hashes.SHA256())
        return f"{text}.{base64url(signature)}"


class Provider(ThreadingHTTPServer):
    """A token endpoint for client credentials, over TLS if it has an `identity`.

    `issued` maps each token to its expiry, and `forms` has the body of each request.
    """

    def __init__(self, signer, identity=None):
        super().__init__(("127.0.0.1", 0), TokenHandler)
        self.signer, self.lifetime, self.outage = signer, 600, None
        self.issued, self.forms = {}, []
        if identity:
            self.socket = tls_context(identity).wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if identity else 'http'}://127.0.0.1:{self.server_port}/token"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def issue(self):
        now = time.time()
        claims = {"iss": ISSUER, "aud": AUDIENCE, "sub": CLIENT_ID, "jti": str(now)}
        token = self.signer.sign(claims | {"iat": int(now), "exp": int(now) + self.lifetime})
        self.issued[token] = now + self.lifetime
        return {"access_token": token, "token_type": "Bearer", "expires_in": self.lifetime}

    def accepts(self, token):
        return time.time() < self.issued.get(token, 0)

    def outlive_tokens(self):
        """Returns once all the tokens that it has issued so far have expired."""
        time.sleep(max(0, max(list(self.issued.values())) - time.time()))


class TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = dict(parse_qsl(self.rfile.read(int(self.headers["content-length"])).decode()))
        self.server.forms.append(form)
        if self.server.outage:
            status, answer = self.server.outage, {"error": "temporarily_unavailable"}
        elif self.headers["authorization"] != basic(f"{CLIENT_ID}:{CLIENT_SECRET}"):
            status, answer = 401, {"error": "invalid_client"}
        elif form.get("grant_type") != "client_credentials":
            status, answer = 400, {"error": "unsupported_grant_type"}
        else:
            status, answer = 200, self.server.issue()
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class GuardedRegistry(Registry):
    """It speaks TLS, and answers if `admits` holds of the bearer token, which may be None.

    `calls` has the headers of each request, and `refused` counts the 401s.
    """

    def __init__(self, identity, admits, asks_for_certificate=False):
        self.context, self.admits = tls_context(identity, asks_for_certificate), admits
        self.calls, self.refused = [], 0
        super().__init__()
        self.RequestHandlerClass = BearerHandler
        self.url = f"https://127.0.0.1:{self.server_port}"

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def get_request(self):
        connection, address = super().get_request()
        return self.context.wrap_socket(connection, server_side=True), address


class BearerHandler(Handler):
    def do_GET(self):
        self.server.calls.append({name.lower(): value for name, value in self.headers.items()})
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        del self.headers["authorization"]
        if self.server.admits(token if scheme == "Bearer" else None):
            self.headers["authorization"] = basic(AUTH)
        else:
            self.server.refused += 1
        super().do_GET()

    def finish(self):
        """An answer has no length, so a client needs TLS's own notice that it is complete."""
        super().finish()
        with contextlib.suppress(OSError):
            self.connection.unwrap()
