"""Which user has the other end of a loopback connection, by the kernel's sock_diag(7)."""

import ipaddress
import socket
import struct

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_LOOPBACK_INTERFACE = 1
# A netlink header, then the family, protocol and states, then the two ends, interface and cookie.
_QUESTION = struct.Struct("=IHH8xBB2xI2s2s16s16sIII")
_ANSWER = struct.Struct("=4xH74xI")  # the message's type, and the uid


def owner(client: Address, server: Address) -> int | None:
    """None if the kernel does not know: the client may be on a virtual machine's host."""
    ends = [ipaddress.ip_address(host) for host, _ in (client, server)]
    family = socket.AF_INET if ends[0].version == 4 else socket.AF_INET6
    question = _QUESTION.pack(
        *(_QUESTION.size, _BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY),
        *(port.to_bytes(2) for _, port in (client, server)),
        *(end.packed for end in ends),
        *(_LOOPBACK_INTERFACE, _ANY, _ANY),
    )
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(question)
            kind, uid = _ANSWER.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):
        return None
    return uid if kind == _BY_FAMILY else None
