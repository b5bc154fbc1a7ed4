"""A BMC on loopback that gives DCMI's power reading and holds its limit. Usage: bmc_dcmi.py PORT FILE

FILE holds the watts or a negative completion code, the state byte, and perhaps the privilege that a reading takes.
FILE.limit, if it is there, holds the limit as JSON, with every exception action that has been written.
"""

import json
import struct
import sys
from pathlib import Path

from pyghmi.ipmi.bmc import Bmc

DCMI = 0xDC


class DcmiBmc(Bmc):
    def __init__(self, port, file):
        super().__init__({"admin": "test-only"}, port=port, address="127.0.0.1")
        self.file = Path(file)
        self.limit_file = Path(f"{file}.limit")

    def sessionless_data(self, data, sockaddr):
        data = bytes(data)
        if data[:4] == b"\x06\x00\xff\x06" and data[8:9] == b"\x80":
            # pyghmi does not answer the presence ping, without which python-ipmi will not log in.
            pong = data[:8] + bytes([0x40, data[9], 0, 16]) + data[4:8] + bytes(4) + b"\x81" + bytes(7)
            self.serversocket.sendto(pong, sockaddr)
        elif data[4:6] == b"\x06\x10" and len(data) > 28 and data[28] != 1:
            # pyghmi accepts sessions that it cannot serve. Refusing them sends the client to cipher suite 3.
            head = b"\x06\x00\xff\x07\x06\x11" + bytes(8) + struct.pack("<H", 8)
            self.serversocket.sendto(head + bytes([data[16], 0x04, 0, 0]) + data[20:24], sockaddr)
        else:
            super().sessionless_data(data, sockaddr)

    def handle_raw_request(self, request, session):
        if request["netfn"] == 0x2C and request["command"] in (3, 4, 5) and self.limit_file.exists():
            code, data = self.handle_limit(request["command"], bytes(request["data"]))
            return session.send_ipmi_response(code=code, data=[DCMI, *data])
        if (request["netfn"], request["command"]) != (0x2C, 0x02):
            return super().handle_raw_request(request, session)
        watts, state, *privilege = map(int, self.file.read_text().split())
        if session.clientpriv < max(privilege, default=0):
            return session.send_ipmi_response(code=0xD4, data=[DCMI])
        if watts < 0:
            return session.send_ipmi_response(code=-watts, data=[DCMI])
        # The minimum, maximum and average differ from the current reading, so that a mix-up shows.
        return session.send_ipmi_response(data=[DCMI, *struct.pack("<4HIIB", watts, 1, 2000, 3, 0, 1000, state)])

    def handle_limit(self, command, data):
        limit = json.loads(self.limit_file.read_text())
        if len(data) != {3: 3, 4: 15, 5: 4}[command] or data[0] != DCMI:
            return 0xC7, b""
        if command == 3:
            fields = (limit[name] for name in ("action", "watts", "correction_ms", "sampling_s"))
            return 0 if limit["active"] else 0x80, struct.pack("<2xBHI2xH", *fields)
        if command == 4:
            action, watts, correction_ms, sampling_s = struct.unpack("<4xBHI2xH", data)
            if code := 0x84 * (not 100 <= watts <= 2000) or 0x85 * (correction_ms < 1000) or 0x89 * (not sampling_s):
                return code, b""
            limit |= {"action": action, "watts": watts, "correction_ms": correction_ms, "sampling_s": sampling_s}
            limit["actions"].append(action)
        else:
            limit["active"] = bool(data[1])
        draft = self.limit_file.with_suffix(".draft")
        draft.write_text(json.dumps(limit))
        draft.replace(self.limit_file)
        return 0, b""


if __name__ == "__main__":
    DcmiBmc(int(sys.argv[1]), sys.argv[2]).listen()
