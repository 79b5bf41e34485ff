"""Fetches a page with QKD."""

import contextlib
import ssl
import struct
import sys
import urllib.request

GROUPS = [0xFED0]  # qkd_x25519mlkem768


def offers_only(context: ssl.SSLContext, groups: list[int]) -> bool:
    """Has the context write a hello to memory, and looks at its list of groups."""
    hello = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="test").do_handshake()
    size = 2 * len(groups)
    supported_groups = struct.pack(f"!{3 + len(groups)}H", 10, size + 2, size, *groups)
    return supported_groups in hello.read()


context = ssl.create_default_context(cafile="ca.pem")
context.minimum_version = ssl.TLSVersion.TLSv1_3
# Python cannot name our group, so openssl.cnf has to, and OpenSSL ignores a missing or faulty one.
if not offers_only(context, GROUPS):
    sys.exit("set OPENSSL_CONF to the openssl.cnf that `qkdkem init` wrote")

url = "https://localhost:8443/"
# urlopen would also follow a redirect to http://.
opener = urllib.request.OpenerDirector()
opener.add_handler(urllib.request.HTTPSHandler(context=context))
opener.add_handler(urllib.request.HTTPErrorProcessor())
opener.add_handler(urllib.request.HTTPDefaultErrorHandler())
with opener.open(url, timeout=30) as reply:
    print(reply.read().decode())
