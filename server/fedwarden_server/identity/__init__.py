"""Client identities: the certificate authority and its invitations."""
