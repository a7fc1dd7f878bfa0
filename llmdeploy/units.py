"""Sizes in bytes, as messages and tables show them."""


def format_bytes(count: float) -> str:
    if count >= 1000 << 20:
        return f"{count / 2**30:.2f} GiB"
    if count >= 10 << 20:
        return f"{count / 2**20:.0f} MiB"
    return f"{count / 2**10:,.0f} KiB"
