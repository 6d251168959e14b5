"""Authorities and certificates for tests, and the flags and arguments that name them."""

import ssl
import subprocess


def issue(folder, name, authority=None, hosts=("127.0.0.1",)):
    """Writes NAME.pem and NAME.key. With no authority, it makes one."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    command += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
    if authority:
        names = ",".join(f"IP:{host}" for host in hosts)
        command += f" -CA {authority}.pem -CAkey {authority}.key"
        command += f" -addext subjectAltName={names} -addext basicConstraints=CA:FALSE"
    else:
        command += " -addext keyUsage=keyCertSign"  # Python 3.13 demands it.
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def issue_all(folder):
    issue(folder, "ca")
    issue(folder, "other-ca")
    issue(folder, "server", "ca")
    issue(folder, "misnamed", "ca", ["127.0.0.2"])
    issue(folder, "client", "ca")
    issue(folder, "stranger", "other-ca")
    return folder


def serving(pki, name="server"):
    return "--tls-cert", pki / f"{name}.pem", "--tls-key", pki / f"{name}.key"


def identity(pki, name):
    return {"client_cert": pki / f"{name}.pem", "client_key": pki / f"{name}.key"}


def server_context(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "server.pem", pki / "server.key")
    return context
