"""The network of sandboxed commands: allowed hosts, the proxy and the socket broker."""
