"""Fetches a page with QKD."""

import os
import ssl
import sys
import urllib.request

# Python cannot name a provider's group, so openssl.cnf has to, and OpenSSL ignores a missing one.
if not os.path.isfile(os.environ.get("OPENSSL_CONF", "")):
    sys.exit("set OPENSSL_CONF to the openssl.cnf that `qkdkem init` wrote")

context = ssl.create_default_context(cafile="ca.pem")
context.minimum_version = ssl.TLSVersion.TLSv1_3
url = "https://localhost:8443/"
with urllib.request.urlopen(url, context=context, timeout=30) as reply:
    print(reply.read().decode())
