"""The policies by name."""

from fedwarden_server.policies.base import Policy
from fedwarden_server.policies.blacklist import BlacklistPolicy
from fedwarden_server.policies.evidence import EvidencePolicy
from fedwarden_server.policies.majority import MajorityPolicy

POLICIES: dict[str, type[Policy]] = {
    "blacklist": BlacklistPolicy,
    "evidence": EvidencePolicy,
    "majority": MajorityPolicy,
    "none": Policy,
}
