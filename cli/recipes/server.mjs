import { readFileSync } from "node:fs";
import { createServer } from "node:https";

const options = {
  cert: readFileSync("server.pem"),
  key: readFileSync("server.key"),
  minVersion: "TLSv1.3",
  ecdhCurve: "qkd_x25519mlkem768",
};
createServer(options, (request, reply) => reply.end("hello from Node\n")).listen(8443, "127.0.0.1");
