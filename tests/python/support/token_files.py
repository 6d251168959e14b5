"""Writes the lines of a server's token file."""

import hashlib


def line(token, grant):
    return f"{token} sha256:{hashlib.sha256(token.encode()).hexdigest()} {grant}\n"
