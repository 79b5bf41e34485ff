import { readFileSync } from "node:fs";
import { get } from "node:https";

const options = {
  ca: readFileSync("ca.pem"),
  minVersion: "TLSv1.3",
  ecdhCurve: "qkd_x25519mlkem768",
};
get("https://localhost:8443/", options, (reply) => reply.pipe(process.stdout));
