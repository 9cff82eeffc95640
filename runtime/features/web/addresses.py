"""Decide whether an address belongs to the public internet."""

from ipaddress import IPv4Address, ip_address, ip_network

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Azure's host agent has an address that looks public; older Pythons take the rest for public.
_NEVER = tuple(map(ip_network, ("168.63.129.16/32", "192.0.0.0/24", "2001::/23", "3fff::/20")))


def is_public(text: str) -> bool:
    address = ip_address(text)
    if address.version == 6:
        inner = IPv4Address(int(address) % 2**32) if address in _NAT64 else None
        if inner := inner or address.ipv4_mapped or address.sixtofour:
            return is_public(str(inner))
        if address not in _GLOBAL_UNICAST:
            return False
    listed = any(address in network for network in _NEVER)
    return address.is_global and not address.is_multicast and not listed
