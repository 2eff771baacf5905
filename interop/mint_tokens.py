"""Prints an identity provider's keys, and tokens that are right and wrong in each way."""

import json
import time

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from jwt.algorithms import ECAlgorithm, HMACAlgorithm, RSAAlgorithm

old, stranger = (rsa.generate_private_key(65537, 2048) for _ in range(2))
new, secret, now = ec.generate_private_key(ec.SECP256R1()), b"s" * 32, int(time.time())


def token(key=old, algorithm="RS256", kid="old", **changes):
    claims = {"iss": "https://id.example.com", "aud": "agents", "sub": "alice", "exp": now + 3600}
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    return jwt.encode(claims, key, algorithm, {"kid": kid})


keys = {
    "old": RSAAlgorithm.to_jwk(old.public_key(), as_dict=True),
    "new": ECAlgorithm.to_jwk(new.public_key(), as_dict=True),
    "shared secret": HMACAlgorithm.to_jwk(secret, as_dict=True),
    "unknown kind": {"kty": "AKP"},
}
tokens = {
    "old": token(),
    "new": token(new, "ES256", "new"),
    "bob": token(new, "ES256", "new", sub="bob"),
    "expired": token(exp=now - 600),
    "early": token(nbf=now + 1800),
    "other audience": token(aud="mail"),
    "other issuer": token(iss="https://other.example.com"),
    "no audience": token(aud=None),
    "no subject": token(sub=None),
    "empty subject": token(sub=""),
    "forged": token(stranger),
    "shared secret": token(secret, "HS256", "shared secret"),
    "unsigned": token(None, "none"),
}
print(
    json.dumps({"keys": {kid: key | {"kid": kid} for kid, key in keys.items()}, "tokens": tokens})
)
