"""Turns a deployment's name, which may be any text, into a label for file names and DNS."""

import hashlib
import re

# This leaves room, within DNS's 63 characters, for a hash and for Kubernetes's own suffixes.
_MAX_SLUG_LENGTH = 36
# The Kubernetes export names a Service and a Secret by adding these to a deployment's label.
_RESERVED_SUFFIXES = ("-peers", "-mtls")


def dns_label(name: str) -> str:
    """Returns the name itself if it is a safe label. Different names get different labels."""
    is_safe = name == _slug(name) and not name.endswith(_RESERVED_SUFFIXES)
    return name if is_safe else hashed_label(name)


def hashed_label(name: str) -> str:
    """Returns "my-model-1-b1ef2349" for "my/model 1". Stored records are found by this."""
    return f"{_slug(name)}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def _slug(name: str) -> str:
    """Returns lower-case letters, digits and hyphens, starting with a letter."""
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:_MAX_SLUG_LENGTH].rstrip("-")
    return slug if slug[:1].isalpha() else f"model-{slug}".rstrip("-")
