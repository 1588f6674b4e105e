"""Code shared by the coordinator and its clients."""

import os

# gRPC reads these once, when it is imported. Its fork handlers can hang a DataLoader's workers,
# which never use it, and its log would duplicate our message for every failed handshake.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# The default resolver, c-ares, bypasses NSS, and so mDNS, LDAP and the resolvers of VPNs.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
