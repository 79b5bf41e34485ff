"""A KME's status route behind Python's `ssl`. Arguments: the port, and a way to set TLS up."""

import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

port, way = int(sys.argv[1]), sys.argv[2]
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("kme.pem", "kme.key")
context.load_verify_locations("ca.pem")
context.verify_mode = ssl.CERT_REQUIRED
if way == "post-handshake":
    context.post_handshake_auth = True
elif way != "default":
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(way)


class Status(BaseHTTPRequestHandler):
    def do_GET(self):
        if way == "post-handshake":
            self.connection.verify_client_post_handshake()
        self.send_response(200)
        self.send_header("Content-Length", "23")
        self.end_headers()
        self.wfile.write(b'{"stored_key_count": 7}')


server = HTTPServer(("127.0.0.1", port), Status)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
